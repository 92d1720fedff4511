// Moves and reduces dense CPU memory between the ranks of a mesh.
#pragma once

#include "control/watch.h"
#include "tensor/bytes.h"
#include "tensor/kernels.h"

namespace ddpffi {

// Sixteen bytes that show whether the ranks made the same call.
struct Signature {
  // The hash of a call that its rank refused, which agrees with nothing.
  static constexpr uint64_t kRefused = 0;

  // Of what must be equal on all ranks.
  uint64_t hash = kRefused;
  // Of what must match in pairs: a sender adds the hash of a part's shape, and its receiver
  // subtracts it. Over all ranks it sums to zero.
  uint64_t balance = 0;
};

// Thrown on every rank alike, before any output is written. The transport stays usable.
struct Disagreement : std::exception {};

// `signature_of(rank)` gives each rank's.
template <class SignatureOf>
void require_agreement(int64_t size, const SignatureOf& signature_of) {
  const uint64_t hash = signature_of(0).hash;
  uint64_t balance = 0;
  for (int64_t rank = 0; rank < size; ++rank) {
    const Signature signature = signature_of(rank);
    if (signature.hash != hash) throw Disagreement();
    balance += signature.balance;
  }
  if (hash == Signature::kRefused || balance != 0) throw Disagreement();
}

// One collective, which may take several operations of the transport.
struct Call {
  Watch& watch;
  Signature signature;
  // The ranks are known to agree, so a comparison that costs anything can be skipped.
  bool agreed = false;
  // The caller gave one tensor rather than a list, for which stock ranks send other traffic.
  bool single_tensor = false;
};

// One collective runs at a time. An output overlaps no input, but for a rank's own part, which may
// be exactly in place. Nothing is read or written after an operation has returned or thrown.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual const char* name() const = 0;
  // Whether differing signatures are noticed.
  virtual bool compares_calls() const = 0;

  virtual void barrier(Call& call) = 0;
  virtual void broadcast(Call& call, Bytes data, int64_t root) = 0;
  virtual void all_reduce(Call& call, Bytes data, const Reduction& reduction) = 0;
  // Writes on the root only.
  virtual void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) = 0;
  virtual void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                              const Reduction& reduction) = 0;
  virtual void all_gather(Call& call, BytesList outputs, Bytes input) = 0;
  virtual void all_to_all(Call& call, BytesList outputs, BytesList inputs) = 0;
  // The lists are empty except on the root.
  virtual void gather(Call& call, BytesList outputs, Bytes input, int64_t root);
  virtual void scatter(Call& call, Bytes output, BytesList inputs, int64_t root);
  // After a collective's last operation.
  virtual void finish(Call& /*call*/) {}

  // Every rank calls. Memory that all_reduce needs not copy, or null if there is none to be had.
  virtual std::shared_ptr<std::byte> allocate(Watch& /*watch*/, size_t /*size*/) { return nullptr; }

  // A stream each way between two ranks, apart from collectives, with equal sizes at both ends.
  // Each stream is used by one thread at a time.
  virtual void send(Watch& watch, int64_t peer, Bytes data) = 0;
  virtual void receive(Watch& watch, int64_t peer, Bytes data) = 0;

  // From any thread: the group's health has changed, so waits should look at it now.
  virtual void on_trouble() = 0;
};

}  // namespace ddpffi
