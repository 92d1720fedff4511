// Gloo's connections between the ranks of a team, with waits that can be ended.
#pragma once

#include "base/torch_plugin.h"
#include "transport/transport.h"

namespace ddpffi {

// The bytes to send to a peer, or the memory in which to receive from it.
struct PeerBuffer {
  int64_t peer;
  Bytes data;
};
using PeerBuffers = std::vector<PeerBuffer>;

class Gloo {
 public:
  // Exchanges on different channels may run at the same time.
  enum Channel : uint8_t { kMessages, kFirstCollective, kSecondCollective, kNonces };

  // Every rank of `team` calls.
  static std::unique_ptr<Gloo> connect(const Team& team, WaitContext& waiter) {
    return torch_plugin("Gloo").connect_gloo(team, waiter);
  }
  virtual ~Gloo() = default;

  // Moves all buffers at once. Both ends must give a buffer the same size, which is not zero. If
  // this throws, the group has failed and Gloo no longer uses the memory.
  virtual void exchange(WaitContext& waiter, Channel channel, const PeerBuffers& receives,
                        const PeerBuffers& sends) = 0;
  // Makes waits check the group's health now. Any thread may call it.
  virtual void wake() = 0;
};

}  // namespace ddpffi
