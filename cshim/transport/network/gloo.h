// Gloo's connections between the ranks of a team, with waits that can be ended.
#pragma once

#include "transport/transport.h"

namespace ddpffi {

// Some bytes for a peer, or the place for a peer's.
struct Parcel {
  int64_t peer;
  Bytes data;
};
using Parcels = std::vector<Parcel>;

// Defined in torch/: in a build without it, says that `user` cannot have Gloo.
void require_gloo(const char* user);

class Gloo {
 public:
  // Exchanges on different channels may run at the same time.
  enum Channel : uint8_t { kMessages, kFirstLane, kSecondLane };

  // Defined in torch/. Every rank of `team` calls. The watch's scope says whether that is a step of
  // the whole group's, or concerns a pair alone.
  static std::unique_ptr<Gloo> connect(const Team& team, Watch& watch);
  virtual ~Gloo() = default;

  // Moves all parcels at once. Both ends give a parcel the same size, which is not zero. If this
  // throws, the group has failed and Gloo has let go of the memory.
  virtual void exchange(Watch& watch, Channel channel, const Parcels& receives,
                        const Parcels& sends) = 0;
  // From any thread: makes waits look at the group's health now.
  virtual void wake() = 0;
};

}  // namespace ddpffi
