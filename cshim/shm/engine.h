// The collectives of the shm backend, as sequences of rounds on a Board.
#pragma once

#include <map>

#include "shm/board.h"

namespace ddpffi {

class ShmEngine final : public Transport {
 public:
  // Every rank calls. Null on all, with the reason, if memory cannot be shared.
  static std::unique_ptr<ShmEngine> create(Watch& watch, std::string& why_not);
  ShmEngine(std::unique_ptr<Board> board, const Mesh& mesh);

  const char* name() const override { return "shm"; }
  bool compares_calls() const override { return true; }

  void barrier(Call& call) override { board_->first_round(call); }
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;

  std::shared_ptr<std::byte> allocate(Watch& watch, size_t size) override;

  void send(Watch& watch, int64_t peer, Bytes data) override;
  void receive(Watch& watch, int64_t peer, Bytes data) override;

  void on_trouble() override;

 private:
  struct Allocation {
    uint64_t number;
    std::weak_ptr<SharedMemory> memory;
  };

  void round(Call& call, size_t index);
  // These three return false after the first round if some rank offered its tensor in place.
  bool reduce_staged(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  bool reduce_whole(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  bool reduce_in_slices(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  // Returns false after the first round unless all ranks offer their parts of this allocation.
  bool reduce_in_place(Call& call, Bytes data, uint64_t number, const SharedMemory& memory,
                       const Reduction& reduction);
  bool anyone_offers_in_place();
  void stream(Watch& watch, int64_t peer, Bytes data, bool sending);

  std::unique_ptr<Board> board_;
  const Health& health_;
  const int64_t rank_;
  const int64_t size_;
  // Bytes that a rank stages in a round, and the share of that for each peer.
  const size_t chunk_;
  const size_t slice_;
  std::vector<const std::byte*> sources_;
  // By the address of this rank's part.
  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
  uint64_t allocation_count_ = 0;
};

}  // namespace ddpffi
