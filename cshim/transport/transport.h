// Moves and reduces dense CPU memory between the ranks of a team.
#pragma once

#include "control/agreement.h"
#include "tensor/bytes.h"
#include "tensor/kernels.h"

namespace ddpffi {

class Fifo;

// One collective, which may take several operations of the transport.
struct Call {
  WaitContext& waiter;
  Signature signature;
  // The ranks are known to agree, so a comparison that costs anything can be skipped.
  bool agreed = false;
  // The caller gave one tensor rather than a list, for which stock ranks send other traffic.
  bool single_tensor = false;
  // Some rank is waiting on a network, whose threads need the cores that spinning would take.
  bool awaits_network = false;
};

// One collective runs at a time. An output overlaps no input, but for a rank's own part, which may
// be exactly in place. Nothing is read or written after an operation has returned or thrown, and
// nothing is written if it throws Disagreement.
class Transport {
 public:
  explicit Transport(Team team) : team_(std::move(team)) {}
  virtual ~Transport() = default;

  const Team& team() const { return team_; }
  virtual const char* name() const = 0;
  // Whether differing signatures are noticed.
  virtual bool compares_calls() const { return true; }

  virtual void barrier(Call& call) = 0;
  virtual void broadcast(Call& call, Bytes data, int64_t root) = 0;
  virtual void all_to_all(Call& call, BytesList outputs, BytesList inputs) = 0;

  // By default these are built on all_to_all, and reduce in rank order.
  virtual void all_gather(Call& call, BytesList outputs, Bytes input);
  // The lists are empty except on the root.
  virtual void gather(Call& call, BytesList outputs, Bytes input, int64_t root);
  virtual void scatter(Call& call, Bytes output, BytesList inputs, int64_t root);
  virtual void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                              const Reduction& reduction);
  virtual void all_reduce(Call& call, Bytes data, const Reduction& reduction);
  // Writes on the root only.
  virtual void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction);
  // Every rank passes bytes of any length, and gets those of all ranks.
  std::vector<std::string> all_gather_bytes(Call& call, std::string mine);

  // Called after a collective's last operation.
  virtual void finish(Call& /*call*/) {}

  // Every rank calls. Returns memory that all_reduce need not copy, or null if there is none.
  virtual std::shared_ptr<std::byte> allocate(WaitContext& /*waiter*/, size_t /*size*/) {
    return nullptr;
  }

  // Tells the peers that this rank is about to begin the next collective, and waits briefly for
  // them to say the same. False also if they cannot be asked. Any thread may call it between
  // collectives.
  virtual bool peers_are_ready() { return false; }

  // For messages to the ranks that share memory with this one, if any do.
  virtual Fifo* fifo() { return nullptr; }
  // For large messages to the others: a stream each way between two ranks, with equal sizes at both
  // ends. Each stream is used by one thread at a time.
  virtual void send(WaitContext& waiter, int64_t peer, Bytes data);
  virtual void receive(WaitContext& waiter, int64_t peer, Bytes data) {
    Transport::send(waiter, peer, data);
  }

  // Any thread calls this when the group's health has changed, to make waits check it now.
  virtual void on_trouble() = 0;

 private:
  const Team team_;
  Scratch received_;
};

}  // namespace ddpffi
