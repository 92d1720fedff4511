// Collectives on several hosts: shared memory inside each, and the network between their leaders.
//
// Data passes through a dock, which is memory that a host's ranks share. It does so a piece at a
// time, in three stages that overlap: the ranks load a piece, their leader exchanges it with the
// other leaders, and the ranks unload what came.
#pragma once

#include "base/serial_queue.h"
#include "transport/network/network.h"
#include "transport/shm/engine.h"

namespace ddpffi {

class TwoLevelTransport final : public Transport {
 public:
  // Every rank calls. Null on all if the ranks of some host cannot share memory.
  static std::unique_ptr<TwoLevelTransport> create(const Team& team, Watch& watch);
  TwoLevelTransport(const Team& team, std::unique_ptr<ShmEngine> local,
                    std::shared_ptr<SharedMemory> dock, std::unique_ptr<NetworkTransport> across);

  const char* name() const override { return "gloo"; }

  // moves.cpp
  void barrier(Call& call) override;
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;
  // reductions.cpp
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;

  void finish(Call& call) override;
  Postbox* postbox() override { return local_->postbox(); }
  void send(Watch& watch, int64_t peer, Bytes data) override;
  void receive(Watch& watch, int64_t peer, Bytes data) override;
  void on_trouble() override;

 private:
  // The most that a room holds, apart from what rounding adds.
  static constexpr size_t kLargestPiece = 4 << 20;

  // Two pieces cross at a time, so that the network has no pause between them.
  static constexpr size_t kLanes = 2;

  // One of a call's pieces, and the room of the dock that it passes through.
  struct Piece {
    // This piece of `whole`. All pieces but the last are multiples of any element.
    Bytes of(Bytes whole) const;
    size_t size_of(size_t whole) const;

    size_t index;
    size_t count;
    Bytes room;
    // On a leader, the lane that it crosses on.
    NetworkTransport* across;
  };
  // A stage is given the call to use on its level. Only leaders cross, on threads of their own.
  using Stage = std::function<void(Call&, const Piece&)>;
  struct Stages {
    Stage load;
    Stage cross;
    Stage unload;
  };
  // Gloo's connection to a rank of another host, which is made for their first large message.
  struct Pair {
    std::mutex connecting;
    std::unique_ptr<Gloo> gloo;
  };
  class Crossing;

  // two_level.cpp
  static size_t room_size(const Team& team);
  static size_t count_pieces(size_t size);
  void pipeline(Call& call, size_t count, const Stages& stages);
  Piece piece_at(size_t index, size_t count) const;
  std::span<uint64_t> balances(const Piece& piece) const;
  Gloo& pair_with(int64_t peer, Watch& watch);

  // moves.cpp
  // Where a piece of each rank's part lies in its room, host after host, at `scale` times its size.
  struct Places {
    std::vector<Bytes> of_ranks;
    std::vector<Bytes> of_hosts;
  };
  Places lay_out(const Piece& piece, BytesList parts, size_t scale = 1) const;

  // reductions.cpp
  void reduce_on_host(Call& call, std::byte* partial, BytesList inputs, const Reduction& reduction);

  const std::unique_ptr<ShmEngine> local_;
  const std::shared_ptr<SharedMemory> dock_;
  // Null but on leaders.
  std::array<std::unique_ptr<NetworkTransport>, kLanes> across_;
  std::array<SerialQueue, kLanes> crossers_{SerialQueue("ddpffi-cross"),
                                            SerialQueue("ddpffi-cross")};
  bool dock_is_committed_ = false;
  size_t pieces_passed_ = 0;
  Scratch joined_;

  std::mutex pairs_mutex_;
  std::map<int64_t, Pair> pairs_;
};

}  // namespace ddpffi
