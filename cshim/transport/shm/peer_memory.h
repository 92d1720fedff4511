// Reading another rank's own memory through the kernel, which takes one copy where staging takes
// two. Many systems forbid it. Nothing is ever written this way: the owner may have timed out.
#pragma once

#include "transport/transport.h"

namespace ddpffi {

class PeerMemory {
 public:
  // Every rank calls. Returns null on all unless each can read every other's memory, and either
  // that is faster on this processor or DDPFFI_READ_PEER_MEMORY asks for it.
  static std::unique_ptr<PeerMemory> probe(const Team& team, WaitContext& waiter);

  // False if the system refused, with `to` partly written.
  bool read(Bytes to, int64_t peer, uintptr_t address) const;

 private:
  std::vector<int64_t> process_ids_;
};

}  // namespace ddpffi
