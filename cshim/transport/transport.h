// Moves and reduces dense CPU memory between the ranks of a team.
#pragma once

#include "control/agreement.h"
#include "tensor/bytes.h"
#include "tensor/kernels.h"

namespace ddpffi {

class Postbox;

// One collective, which may take several operations of the transport.
struct Call {
  Watch& watch;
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

  // Unless a transport knows better, these are made of all_to_all, and reduce in rank order.
  virtual void all_gather(Call& call, BytesList outputs, Bytes input);
  // The lists are empty except on the root.
  virtual void gather(Call& call, BytesList outputs, Bytes input, int64_t root);
  virtual void scatter(Call& call, Bytes output, BytesList inputs, int64_t root);
  virtual void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                              const Reduction& reduction);
  virtual void all_reduce(Call& call, Bytes data, const Reduction& reduction);
  // Writes on the root only.
  virtual void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction);

  // After a collective's last operation.
  virtual void finish(Call& /*call*/) {}

  // Every rank calls. Memory that all_reduce needs not copy, or null if there is none to be had.
  virtual std::shared_ptr<std::byte> allocate(Watch& /*watch*/, size_t /*size*/) { return nullptr; }

  // Between collectives, from any thread: tells the peers that this rank is about to begin the
  // next, and waits a moment for them to say the same. False also if they cannot be asked.
  virtual bool peers_are_ready() { return false; }

  // For messages to the ranks that share memory with this one, if any do.
  virtual Postbox* postbox() { return nullptr; }
  // For large messages to the others: a stream each way between two ranks, with equal sizes at both
  // ends. Each stream is used by one thread at a time.
  virtual void send(Watch& watch, int64_t peer, Bytes data);
  virtual void receive(Watch& watch, int64_t peer, Bytes data) {
    Transport::send(watch, peer, data);
  }

  // From any thread: the group's health has changed, so waits should look at it now.
  virtual void on_trouble() = 0;

 private:
  const Team team_;
  Scratch received_;
};

}  // namespace ddpffi
