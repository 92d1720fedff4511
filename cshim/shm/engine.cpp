#include "shm/engine.h"

#include <algorithm>
#include <cstring>

namespace ddpffi {
namespace {

// Small enough to stay in a core's own cache between being written and being read.
constexpr size_t kChunk = 128 << 10;
// Up to here one round in which every rank reduces everything beats two that share the work.
constexpr size_t kLargestWhole = 8 << 10;
// Below this, staging costs less than the second round that reducing in place needs.
constexpr size_t kSmallestInPlace = 4 << 10;
// A multiple of every element's size, and of the cache line's.
constexpr size_t kAlignment = 64;

size_t divide_up(size_t size, size_t by) { return (size + by - 1) / by; }

// The part of `data` that starts at `offset`; empty past its end.
Bytes window(Bytes data, size_t offset, size_t size) {
  offset = std::min(offset, data.size());
  return data.subspan(offset, std::min(size, data.size() - offset));
}

// The part of `data` that `rank` reduces.
Bytes share_of(Bytes data, int64_t rank, int64_t ranks) {
  const size_t size = divide_up(data.size(), kAlignment * ranks) * kAlignment;
  return window(data, size * rank, size);
}

size_t largest(BytesList list) { return std::ranges::max(list, {}, &Bytes::size).size(); }

// Even an empty call takes one round, to be compared.
size_t rounds_for(size_t size, size_t step) { return std::max<size_t>(1, divide_up(size, step)); }

void stage(std::byte* to, Bytes from) { copy_bytes({to, from.size()}, from.data()); }

}  // namespace

std::unique_ptr<ShmEngine> ShmEngine::create(Watch& watch, std::string& why_not) {
  auto board = Board::create(watch, why_not);
  return board ? std::make_unique<ShmEngine>(std::move(board), watch.mesh()) : nullptr;
}

ShmEngine::ShmEngine(std::unique_ptr<Board> board, const Mesh& mesh)
    : board_(std::move(board)),
      health_(mesh.health()),
      rank_(mesh.rank()),
      size_(mesh.size()),
      // Where every round costs context switches, few large ones are better.
      chunk_(board_->crowded() ? Board::kBufferSize : kChunk),
      slice_(std::min(std::max<size_t>(chunk_ / size_, 16 << 10), Board::kBufferSize / size_) /
             kAlignment * kAlignment),
      sources_(size_) {}

void ShmEngine::round(Call& call, size_t index) {
  if (index == 0) {
    board_->first_round(call);
    return;
  }
  // A long call may never wait long enough to look around otherwise.
  if (index % 64 == 0) call.watch.check(Watch::kKnowsNothing, [] { return Ranks(); });
  board_->round(call.watch);
}

void ShmEngine::broadcast(Call& call, Bytes data, int64_t root) {
  // The others copy one piece out while the root copies the next in, so have several pieces.
  const size_t step =
      board_->crowded() ? chunk_ : std::clamp<size_t>(data.size() / 256 * 64, 16 << 10, chunk_);
  for (size_t index = 0; index < rounds_for(data.size(), step); ++index) {
    const Bytes piece = window(data, index * step, step);
    if (rank_ == root) stage(board_->next_buffer(), piece);
    round(call, index);
    if (rank_ != root) copy_bytes(piece, board_->buffer(root));
  }
}

void ShmEngine::all_gather(Call& call, BytesList outputs, Bytes input) {
  const size_t rounds = rounds_for(largest(outputs), chunk_);
  for (size_t index = 0; index < rounds; ++index) {
    const Bytes mine = window(input, index * chunk_, chunk_);
    stage(board_->next_buffer(), mine);
    round(call, index);
    for (int64_t turn = 0; turn < size_; ++turn) {
      const int64_t rank = (rank_ + turn) % size_;
      copy_bytes(window(outputs[rank], index * chunk_, chunk_),
                 rank == rank_ ? mine.data() : board_->buffer(rank));
    }
  }
}

void ShmEngine::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  // Only the sender and the receiver know a part's size, so the first round settles the count.
  size_t rounds = board_->next_note().extent = rounds_for(largest(inputs), slice_);
  for (size_t index = 0; index < rounds; ++index) {
    const size_t offset = index * slice_;
    for (const int64_t peer : call.watch.mesh().others()) {
      stage(board_->next_buffer() + peer * slice_, window(inputs[peer], offset, slice_));
    }
    round(call, index);
    for (int64_t rank = 0; rank < size_; ++rank) {
      if (index == 0) rounds = std::max<size_t>(rounds, board_->note(rank).extent);
      copy_bytes(window(outputs[rank], offset, slice_),
                 rank == rank_ ? window(inputs[rank], offset, slice_).data()
                               : board_->buffer(rank) + rank_ * slice_);
    }
  }
}

void ShmEngine::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                               const Reduction& reduction) {
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const size_t rounds = rounds_for(largest(inputs), slice_);
  for (size_t index = 0; index < rounds; ++index) {
    const size_t offset = index * slice_;
    for (const int64_t peer : call.watch.mesh().others()) {
      stage(board_->next_buffer() + peer * slice_, window(inputs[peer], offset, slice_));
    }
    round(call, index);
    for (int64_t rank = 0; rank < size_; ++rank) {
      sources_[rank] = board_->buffer(rank) + rank_ * slice_;
    }
    sources_[rank_] = window(inputs[rank_], offset, slice_).data();
    const Bytes result = window(output, offset, slice_);
    kernel(result.data(), sources_, result.size(), reduction);
  }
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
  // Only some of the ranks had a shared tensor, so all start again without.
  if (!done) reduce_staged(call, data, true, reduction);
}

bool ShmEngine::anyone_offers_in_place() {
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (board_->note(rank).extent != 0) return true;
  }
  return false;
}

bool ShmEngine::reduce_staged(Call& call, Bytes data, bool keeps_result,
                              const Reduction& reduction) {
  board_->next_note().extent = 0;
  return size_ <= 2 || data.size() <= kLargestWhole
             ? reduce_whole(call, data, keeps_result, reduction)
             : reduce_in_slices(call, data, keeps_result, reduction);
}

bool ShmEngine::reduce_whole(Call& call, Bytes data, bool keeps_result,
                             const Reduction& reduction) {
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const bool fits_in_note = data.size() <= sizeof(Board::Note::payload);
  const size_t rounds = rounds_for(data.size(), chunk_);
  for (size_t index = 0; index < rounds; ++index) {
    const Bytes piece = window(data, index * chunk_, chunk_);
    stage(fits_in_note ? board_->next_note().payload.data() : board_->next_buffer(), piece);
    round(call, index);
    if (index == 0 && anyone_offers_in_place()) return false;
    if (!keeps_result) continue;
    for (int64_t rank = 0; rank < size_; ++rank) {
      sources_[rank] = fits_in_note ? board_->note(rank).payload.data() : board_->buffer(rank);
    }
    sources_[rank_] = piece.data();
    kernel(piece.data(), sources_, piece.size(), reduction);
  }
  return true;
}

// A rank's buffer has a slot for each peer, with that peer's share of this round's piece. Its own
// slot holds the result of its share of the piece before.
bool ShmEngine::reduce_in_slices(Call& call, Bytes data, bool keeps_result,
                                 const Reduction& reduction) {
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const Ranks& peers = call.watch.mesh().others();
  const size_t step = slice_ * size_;
  Bytes previous;
  for (size_t index = 0; index <= divide_up(data.size(), step); ++index) {
    const Bytes piece = window(data, index * step, step);
    for (const int64_t peer : peers) {
      stage(board_->next_buffer() + peer * slice_, share_of(piece, peer, size_));
    }
    round(call, index);
    if (index == 0 && anyone_offers_in_place()) return false;
    for (const int64_t peer : peers) {
      if (keeps_result) {
        copy_bytes(share_of(previous, peer, size_), board_->buffer(peer) + peer * slice_);
      }
      sources_[peer] = board_->buffer(peer) + rank_ * slice_;
    }
    const Bytes mine = share_of(piece, rank_, size_);
    std::byte* result = board_->next_buffer() + rank_ * slice_;
    sources_[rank_] = mine.data();
    kernel(result, sources_, mine.size(), reduction);
    if (keeps_result) copy_bytes(mine, result);
    previous = piece;
  }
  return true;
}

bool ShmEngine::reduce_in_place(Call& call, Bytes data, uint64_t number, const SharedMemory& memory,
                                const Reduction& reduction) {
  const size_t own_offset = data.data() - memory.part(rank_);
  board_->next_note().extent = number;
  std::memcpy(board_->next_note().payload.data(), &own_offset, sizeof own_offset);
  board_->first_round(call);
  std::array<std::byte*, Board::kMostRanks> tensors;  // NOLINT(*-member-init): filled just below
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (board_->note(rank).extent != number) return false;
    size_t offset = 0;
    std::memcpy(&offset, board_->note(rank).payload.data(), sizeof offset);
    tensors[rank] = memory.part(rank) + offset;
  }

  // Small enough that the result is still in the first cache when it is handed out.
  constexpr size_t kBlock = 8 << 10;
  const ReduceKernel kernel = find_kernel(reduction.dtype, reduction.op);
  const Bytes mine = share_of(data, rank_, size_);
  for (size_t done = 0; done < mine.size(); done += kBlock) {
    // A rank that gave up owns its tensor again. Its farewell will end the wait below.
    if (board_->any_failed()) {
      board_->bell().wait(
          true, call.watch, [] { return false; },
          [&] { call.watch.check(Watch::kNeedsEveryone, [&] { return Ranks{rank_}; }); });
    }
    const Bytes block = window(mine, done, kBlock);
    const size_t offset = block.data() - data.data();
    for (int64_t rank = 0; rank < size_; ++rank) sources_[rank] = tensors[rank] + offset;
    kernel(block.data(), sources_, block.size(), reduction);
    for (const int64_t peer : call.watch.mesh().others()) stage(tensors[peer] + offset, block);
  }
  board_->round(call.watch);
  return true;
}

std::shared_ptr<std::byte> ShmEngine::allocate(Watch& watch, size_t size) {
  std::string why_not;
  const auto memory = SharedMemory::share(watch, size, why_not);
  if (!memory) return nullptr;
  std::erase_if(allocations_, [](const auto& entry) { return entry.second.memory.expired(); });
  allocations_[memory->part(rank_)] = {++allocation_count_, memory};
  return {memory, memory->part(rank_)};
}

void ShmEngine::send(Watch& watch, int64_t peer, Bytes data) { stream(watch, peer, data, true); }

void ShmEngine::receive(Watch& watch, int64_t peer, Bytes data) {
  stream(watch, peer, data, false);
}

void ShmEngine::stream(Watch& watch, int64_t peer, Bytes data, bool sending) {
  const auto [sender, receiver] = sending ? std::pair(rank_, peer) : std::pair(peer, rank_);
  Board::Ring& ring = board_->ring(sender, receiver);
  const Bytes buffer = board_->ring_buffer(sender, receiver);
  std::atomic<uint64_t>& position = sending ? ring.written : ring.read;
  const auto available = [&]() -> size_t {
    const size_t filled = ring.written - ring.read;
    return sending ? buffer.size() - filled : filled;
  };
  const auto missing = [&] { return available() > 0 ? Ranks() : Ranks{peer}; };
  while (!data.empty()) {
    health_.throw_if_failed();
    board_->bell().wait(
        board_->crowded(), watch, [&] { return available() > 0; },
        [&] { watch.check(Watch::kNeedsMissing, missing); });
    // A quarter at a time, so that both sides copy at once.
    const Bytes piece = window(buffer, position % buffer.size(),
                               std::min({available(), data.size(), buffer.size() / 4}));
    if (sending) {
      copy_bytes(piece, data.data());
    } else {
      stage(data.data(), piece);
    }
    position += piece.size();
    board_->bell().ring();
    data = data.subspan(piece.size());
  }
}

void ShmEngine::on_trouble() {
  const auto failure = health_.failure();
  if (failure && failure->code() != DDP_ERROR_CLOSED) board_->mark_failed();
  board_->bell().ring();
}

}  // namespace ddpffi
