// The collectives of the shm backend, as sequences of rounds on a Board.
//
// A rank that could do without staging offers its memory in the first round. If only some ranks
// offer, all find out together, and start again with staging.
#pragma once

#include <map>

#include "transport/shm/peer_memory.h"
#include "transport/shm/postbox.h"

namespace ddpffi {

class ShmEngine final : public Transport {
 public:
  // Every rank calls. Null on all, with the reason, if memory cannot be shared.
  static std::unique_ptr<ShmEngine> create(const Team& team, Watch& watch, Text& why_not);
  ShmEngine(const Team& team, std::unique_ptr<Board> board,
            std::unique_ptr<PeerMemory> peer_memory);

  const char* name() const override { return "shm"; }

  void barrier(Call& call) override { board_->first_round(call); }
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;

  std::shared_ptr<std::byte> allocate(Watch& watch, size_t size) override;

  bool peers_are_ready() override { return board_->peers_are_ready(); }
  Postbox* postbox() override { return size_ > 1 ? &postbox_ : nullptr; }

  void on_trouble() override;

 private:
  struct Allocation {
    uint64_t number;
    std::weak_ptr<SharedMemory> memory;
  };

  // The functions here that return bool give false, with no output written for good, if the ranks
  // must start again.

  // pipeline.h
  bool first_staged_round(Call& call);
  void later_round(Call& call, size_t index);
  template <class Fill, class Drain>
  bool pipeline(Call& call, size_t size, size_t step, const Fill& fill, const Drain& drain);
  template <class Fill, class Drain, class Swap>
  bool pipeline(Call& call, size_t size, size_t step, const Fill& fill, const Drain& drain,
                const Swap& swap);
  // For what every peer reads. With one peer, that is its box.
  std::byte* common_outbox() {
    return size_ == 2 ? board_->outbox(1 - rank_) : board_->next_buffer();
  }
  std::byte* common_inbox(int64_t rank) {
    return size_ == 2 ? board_->inbox(rank) : board_->buffer(rank);
  }

  // moves.cpp
  bool is_worth_reading(size_t size) const;
  template <class InputFor, class OutputFrom>
  bool read_peers(Call& call, const InputFor& input_for, const OutputFrom& output_from);
  template <class InputFor>
  bool exchange(Call& call, BytesList outputs, const InputFor& input_for);

  // reductions.cpp
  bool reduce_staged(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  bool reduce_in_notes(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  bool reduce_whole(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  PairKernel pair_kernel_for(const Reduction& reduction) const {
    return size_ == 2 ? find_pair_kernel(reduction) : nullptr;
  }
  bool reduce_pair(Call& call, Bytes output, Bytes own, Bytes sent, const Reduction& reduction,
                   bool streams_output = false);
  bool reduce_in_slices(Call& call, Bytes data, bool keeps_result, const Reduction& reduction);
  bool reduce_in_place(Call& call, Bytes data, uint64_t number, const SharedMemory& memory,
                       const Reduction& reduction);

  std::unique_ptr<Board> board_;
  Postbox postbox_{*board_, team()};
  std::unique_ptr<PeerMemory> peer_memory_;
  const Ranks& peers_;
  const int64_t rank_;
  const int64_t size_;
  // Bytes that a rank stages in a round for all peers together, and for each one alone.
  const size_t chunk_;
  const size_t slice_;
  std::vector<const std::byte*> sources_;
  // By the address of this rank's part.
  std::map<const std::byte*, Allocation, std::greater<>> allocations_;
  uint64_t allocation_count_ = 0;
};

}  // namespace ddpffi
