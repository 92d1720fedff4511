// Passes a collective's data between hosts in pieces, through a staging buffer that the ranks of
// each host share. Three stages overlap: the ranks load a piece into a slot of that buffer, their
// leader exchanges it with the other hosts' leaders, and the ranks unload the result.
#pragma once

#include "base/executor.h"
#include "transport/network/network.h"
#include "transport/shm/segment.h"

namespace ddpffi {

struct Piece {
  // The number of pieces into which to cut `size` bytes.
  static size_t count_for(size_t size);
  // This piece of `whole`. Every piece but the last has a size that any element's size divides.
  Bytes of(Bytes whole) const;
  size_t size_of(size_t whole) const;

  size_t index;
  size_t count;
  Bytes slot;
  // The channel to the other leaders that carries this piece. Null except on leaders.
  NetworkTransport* network;
};

class HostPipeline {
 public:
  // `load` and `unload` get a call among this host's ranks, and may be null. `exchange` gets a call
  // among the leaders, and runs only on those, perhaps on another thread.
  using Stage = std::function<void(Call&, const Piece&)>;
  struct Stages {
    Stage load;
    Stage exchange;
    Stage unload;
  };

  static size_t staging_size(const Team& team);
  // Every rank of `team` calls, since this connects the leaders. `local` links this host's ranks.
  HostPipeline(const Team& team, WaitContext& waiter, Transport& local,
               std::shared_ptr<SharedMemory> staging);

  void run(Call& call, size_t piece_count, const Stages& stages);
  void finish(Call& call) {
    for (const auto& channel : network_) {
      if (channel) channel->finish(call);
    }
  }
  // Null except on leaders.
  NetworkTransport* network() const { return network_[0].get(); }

 private:
  // Two pieces travel at a time, so that the network is not idle between them.
  static constexpr size_t kChannels = 2;
  class InterHostStage;

  Piece piece_at(size_t index, size_t count) const;
  std::span<uint64_t> balances(const Piece& piece) const;

  const Team& team_;
  Transport& local_;
  const std::shared_ptr<SharedMemory> staging_;
  std::array<std::unique_ptr<NetworkTransport>, kChannels> network_;
  std::array<Executor, kChannels> inter_host_threads_{Executor("ddpffi-hosts"),
                                                      Executor("ddpffi-hosts")};
  bool staging_is_committed_ = false;
  size_t pieces_passed_ = 0;
};

}  // namespace ddpffi
