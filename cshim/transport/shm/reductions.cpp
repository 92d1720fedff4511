// The collectives that combine the ranks' values.
#include "transport/shm/copier.h"
#include "transport/shm/pipeline.h"
#include "transport/shm/private_pages.h"

namespace ddpffi {
namespace {

// Up to here one round in which every rank reduces everything beats two that share the work.
constexpr size_t kLargestWhole = 8 << 10;
// Below this, staging costs less than the second round that reducing in place needs.
constexpr size_t kSmallestInPlace = 2 << 10;

}  // namespace

void ShmEngine::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                               const Reduction& reduction) {
  // Counted twice: a reduction writes so little that streaming pays at half the size.
  const Copier copier(2 * (output.size() + total_size(inputs)) * size_);
  if (pair_kernel_for(reduction) != nullptr) {
    // In place, the lines have just been read, and are best left in the cache.
    const bool streams = copier.exceeds_cache() && output.data() != inputs[rank_].data();
    reduce_pair(call, output, inputs[rank_], inputs[1 - rank_], reduction, streams);
    return;
  }
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  pipeline(
      call, largest(inputs), slice_,
      [&](Block block) {
        for (const int64_t peer : peers_) {
          copier.refill(board_->outbox(peer) + block.position, block.of(inputs[peer]));
        }
      },
      [&](Block block) {
        for (const int64_t peer : peers_) sources_[peer] = board_->inbox(peer) + block.position;
        sources_[rank_] = block.of(inputs[rank_]).data();
        kernel(block.of(output).data(), sources_, block.of(output).size(), reduction);
      });
}

void ShmEngine::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  reduce_staged(call, data, rank_ == root, reduction);
}

void ShmEngine::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  const auto found =
      data.size() >= kSmallestInPlace ? allocations_.lower_bound(data.data()) : allocations_.end();
  const auto memory = found != allocations_.end() ? found->second.memory.lock() : nullptr;
  const bool is_shared = memory && data.data() + data.size() <= found->first + memory->part_size();
  const bool done = is_shared
                        ? reduce_in_place(call, data, found->second.number, *memory, reduction)
                        : reduce_staged(call, data, true, reduction);
  if (!done) reduce_staged(call, data, true, reduction);
}

bool ShmEngine::reduce_staged(Call& call, Bytes data, bool keeps_result,
                              const Reduction& reduction) {
  if (data.size() <= sizeof(Board::Note::payload)) {
    return reduce_in_notes(call, data, keeps_result, reduction);
  }
  if (keeps_result && pair_kernel_for(reduction) != nullptr)
    return reduce_pair(call, data, data, data, reduction);
  return size_ <= 2 || data.size() <= kLargestWhole
             ? reduce_whole(call, data, keeps_result, reduction)
             : reduce_in_slices(call, data, keeps_result, reduction);
}

bool ShmEngine::reduce_in_notes(Call& call, Bytes data, bool keeps_result,
                                const Reduction& reduction) {
  stage(board_->next_note().payload.data(), data);
  if (!first_staged_round(call)) return false;
  if (!keeps_result) return true;
  for (const int64_t peer : peers_) sources_[peer] = board_->note(peer).payload.data();
  sources_[rank_] = data.data();
  find_kernel(reduction.dtype, reduction.op)(data.data(), sources_, data.size(), reduction);
  return true;
}

bool ShmEngine::reduce_whole(Call& call, Bytes data, bool keeps_result,
                             const Reduction& reduction) {
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  return pipeline(
      call, data.size(), chunk_,
      [&](Block block) { stage(common_outbox() + block.position, block.of(data)); },
      [&](Block block) {
        if (!keeps_result) return;
        const Bytes mine = block.of(data);
        for (const int64_t peer : peers_) sources_[peer] = common_inbox(peer) + block.position;
        sources_[rank_] = mine.data();
        kernel(mine.data(), sources_, mine.size(), reduction);
      });
}

// One pass takes the peer's values out of the box, and puts the next of those that it is `sent` in.
bool ShmEngine::reduce_pair(Call& call, Bytes output, Bytes own, Bytes sent,
                            const Reduction& reduction, bool streams_output) {
  const int64_t peer = 1 - rank_;
  const auto set_sources = [&](Block block) {
    sources_[rank_] = block.of(own).data();
    sources_[peer] = board_->inbox(peer) + block.position;
  };
  const auto fill = [&](Block block) {
    stage(board_->outbox(peer) + block.position, block.of(sent));
  };
  const auto drain = [&](Block block) {
    set_sources(block);
    const Bytes result = block.of(output);
    find_kernel(reduction.dtype, reduction.op)(result.data(), sources_, result.size(), reduction);
  };
  return pipeline(call, sent.size(), chunk_, fill, drain, [&](Block last, Block next) {
    const size_t both = std::min(last.of(output).size(), next.of(sent).size());
    set_sources(last);
    find_pair_kernel(reduction)({last.of(output).data(), sources_[0], sources_[1],
                                 board_->outbox(peer), next.of(sent).data(), streams_output},
                                both);
    drain(Block{last.offset + both, last.size - both, both});
    fill(Block{next.offset + both, next.size - both, both});
  });
}

// Each round, a rank sends every peer that peer's share of one piece, and shows all of them the
// result of its own share of the piece before. Its work does not grow with the number of ranks.
bool ShmEngine::reduce_in_slices(Call& call, Bytes data, bool keeps_result,
                                 const Reduction& reduction) {
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const size_t step = slice_ * size_;
  const Copier copier(data.size() * size_);
  Bytes previous;
  for (size_t index = 0; index <= divide_up(data.size(), step); ++index) {
    const Bytes piece = window(data, index * step, step);
    for (const int64_t peer : peers_) {
      copier.refill(board_->outbox(peer), share_of(piece, peer, size_));
    }
    if (index > 0) {
      later_round(call, index);
    } else if (!first_staged_round(call)) {
      return false;
    }
    for (const int64_t peer : peers_) {
      if (keeps_result) copy_bytes(share_of(previous, peer, size_), board_->buffer(peer));
      sources_[peer] = board_->inbox(peer);
    }
    const Bytes mine = share_of(piece, rank_, size_);
    sources_[rank_] = mine.data();
    if (keeps_result && are_shared_lines_slow()) {
      kernel(mine.data(), sources_, mine.size(), reduction);
      stage_for_many(board_->next_buffer(), mine);
    } else {
      kernel(board_->next_buffer(), sources_, mine.size(), reduction);
      if (keeps_result) copy_bytes(mine, board_->next_buffer());
    }
    previous = piece;
  }
  return true;
}

// Each rank reduces its share of all the tensors, and writes the result into all of them.
bool ShmEngine::reduce_in_place(Call& call, Bytes data, uint64_t number, const SharedMemory& memory,
                                const Reduction& reduction) try {
  const size_t own_offset = data.data() - memory.part(rank_);
  board_->next_note().offer = number;
  std::memcpy(board_->next_note().payload.data(), &own_offset, sizeof own_offset);
  board_->first_round(call);
  std::array<std::byte*, Board::kMostRanks> tensors;  // Filled just below.
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (board_->note(rank).offer != number) return false;
    size_t offset = 0;
    std::memcpy(&offset, board_->note(rank).payload.data(), sizeof offset);
    tensors[rank] = memory.part(rank) + offset;
  }

  // Small enough that the result is still in the first cache when it is handed out.
  constexpr size_t kBlock = 4 << 10;
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const PairKernel pair_kernel = pair_kernel_for(reduction);
  const Bytes mine = share_of(data, rank_, size_);
  for (size_t done = 0;; done += kBlock) {
    // A rank that gave up owns its tensor again, and may have changed the block that we last read.
    // Its farewell will end the wait below.
    std::atomic_thread_fence(std::memory_order_acquire);
    if (board_->any_failed()) {
      board_->bell().wait(
          Crowding::kQuota, call.watch, [] { return false; },
          [&] { call.watch.check(team(), Watch::kWholeTeam, [&] { return peers_; }); });
    }
    if (done >= mine.size()) break;
    const Bytes block = window(mine, done, kBlock);
    const size_t offset = block.data() - data.data();
    for (int64_t rank = 0; rank < size_; ++rank) sources_[rank] = tensors[rank] + offset;
    if (pair_kernel != nullptr) {
      pair_kernel({block.data(), sources_[0], sources_[1], tensors[1 - rank_] + offset},
                  block.size());
    } else {
      kernel(block.data(), sources_, block.size(), reduction);
      for (const int64_t peer : peers_) stage(tensors[peer] + offset, block);
    }
  }
  board_->round(call.watch);
  return true;
} catch (const Error&) {
  // A peer may be stopped in the middle of a block, and write it at any later time.
  make_private(data);
  throw;
}

}  // namespace ddpffi
