#include "transport/shm/board.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace ddpffi {
namespace {

// A launcher may have bound each rank to a core of its own, so count the cores of all together.
bool ranks_outnumber_cores(Watch& watch) {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  const std::string mine(reinterpret_cast<const char*>(&cores), sizeof cores);
  for (const std::string& text : watch.mesh().all_gather(mine, watch)) {
    cpu_set_t theirs{};
    text.copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    CPU_OR(&cores, &cores, &theirs);
  }
  return watch.mesh().size() > CPU_COUNT(&cores);
}

}  // namespace

std::unique_ptr<Board> Board::create(Watch& watch, std::string& why_not) {
  const int64_t size = watch.mesh().size();
  if (size > kMostRanks) {
    why_not = concat("it serves at most ", kMostRanks, " ranks");
    return nullptr;
  }
  const size_t part_size = sizeof(Control) + 3 * kBufferSize + ring_size(size) * size;
  auto memory = SharedMemory::share(watch, part_size, why_not);
  if (!memory) return nullptr;
  return std::make_unique<Board>(std::move(memory), watch.mesh().rank(), size,
                                 ranks_outnumber_cores(watch));
}

Board::Board(std::shared_ptr<SharedMemory> memory, int64_t rank, int64_t size, bool crowded)
    : memory_(std::move(memory)),
      rank_(rank),
      size_(size),
      crowded_(crowded),
      box_size_(kBufferSize / size / kLinePair * kLinePair) {}

size_t Board::ring_size(int64_t ranks) {
  return std::min<size_t>(256 << 10, std::bit_floor<size_t>((2 << 20) / ranks));
}

Bytes Board::ring_buffer(int64_t sender, int64_t receiver) {
  const size_t size = ring_size(size_);
  return {memory_->part(sender) + sizeof(Control) + 3 * kBufferSize + receiver * size, size};
}

void Board::first_round(Call& call) {
  call.watch.mesh().health().throw_if_troubled();
  next_note().signature = call.signature;
  round(call.watch);
  require_agreement(size_, [&](int64_t rank) { return note(rank).signature; });
}

void Board::round(Watch& watch) {
  ++round_;
  slot(rank_, round_).round = round_;
  bell().ring();

  const auto has_come = [&](int64_t rank) { return slot(rank, round_).round.load() >= round_; };
  int64_t first_missing = 0;
  const auto all_have_come = [&] {
    while (first_missing < size_ && has_come(first_missing)) ++first_missing;
    return first_missing == size_;
  };
  bell().wait(crowded_, watch, all_have_come, [&] {
    watch.check(Watch::kNeedsMissingOrAny, [&] {
      Ranks missing = watch.mesh().others();
      std::erase_if(missing, has_come);
      return missing;
    });
  });
}

}  // namespace ddpffi
