// Moves and reduces dense CPU memory between the ranks of a team.
#pragma once

#include "control/agreement.h"
#include "tensor/bytes.h"
#include "tensor/kernels.h"

namespace ddpffi {

class Fifo;
class Gloo;

// A connection of Gloo's, and a peer's number in it.
struct GlooPeer {
  Gloo* gloo = nullptr;
  int64_t peer = 0;
};

// The rounding errors of an all-reduce, which the next one adds to its data.
struct ErrorFeedback {
  // A rank that quantizes calls this at the start of each all-reduce.
  void start(size_t count) {
    is_spoiled = false;
    last.resize(count);
    next.resize(count);
  }

  // The errors of the last call, and of this one. They are empty on ranks that do not quantize.
  std::vector<float> last;
  std::vector<float> next;
  // Whether this call's result has a NaN or an infinity.
  std::atomic<bool> is_spoiled{false};
};

// How float32 values are sent between hosts.
struct Quantization {
  // 4 or 8.
  int bits;
  // It is shared, since work may outlive a reducer whose group has failed.
  std::shared_ptr<ErrorFeedback> feedback;
};

// One collective, which may take several operations of the transport.
struct Call {
  WaitContext& waiter;
  Signature signature;
  // The ranks are known to agree, so a comparison that costs anything can be skipped.
  bool agreed = false;
  // An earlier attempt was too strict: the ranks' calls agreed, but their signatures did not.
  bool is_retry = false;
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
  // An all-reduce that sums or averages float32, and may quantize what it sends between hosts. All
  // ranks get the same bits.
  virtual void all_reduce_quantized(Call& call, Bytes data, const Reduction& reduction,
                                    const Quantization& /*quantization*/) {
    all_reduce(call, data, reduction);
  }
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

  // A thread that waits for an asynchronous collective of fewer bytes than this runs it, if
  // peers_are_ready().
  virtual size_t max_size_for_waiter() const { return 0; }
  // Tells the peers that this rank is about to begin the next collective, and waits briefly for
  // them to say the same. False also if they cannot be asked. Any thread may call it between
  // collectives.
  virtual bool peers_are_ready() { return false; }
  // Says the same early, and does not wait. It may do nothing if telling the peers is costly.
  virtual void announce_collective() {}

  // For messages to the ranks that share memory with this one, if any do.
  virtual Fifo* fifo() { return nullptr; }
  // For large messages to the others. Both ends must ask with a `waiter` before the first, which
  // may connect them. Without one, the result is empty until then.
  virtual GlooPeer gloo_to(int64_t peer, WaitContext* waiter);

  // Any thread calls this when the group's health has changed, to make waits check it now.
  virtual void on_trouble() {}

 private:
  const Team team_;
};

}  // namespace ddpffi
