#include "transport/shm/board.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/cpu_quota.h"
#include "base/wire.h"

namespace ddpffi {
namespace {

// A launcher may have bound each rank to a core of its own, or put each under a quota of its own,
// so count what all have together.
Crowding find_crowding(const Team& team, Watch& watch) {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  Writer mine;
  mine.text({reinterpret_cast<const char*>(&cores), sizeof cores});
  for (const CpuQuota& quota : cpu_quotas()) mine.number(quota.cgroup).number(quota.millicores);
  std::map<int64_t, int64_t> ranks_under;
  int64_t tightest = INT64_MAX;
  for (const std::string& text : team.all_gather(mine.bytes(), watch)) {
    Reader in(text);
    cpu_set_t theirs{};
    in.text().copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    CPU_OR(&cores, &cores, &theirs);
    while (!in.at_end()) {
      const int64_t sharing = ++ranks_under[in.number()];
      if (const int64_t quota = in.number(); 1000 * sharing > quota)
        tightest = std::min(tightest, quota);
    }
  }
  if (tightest < 1000 * CPU_COUNT(&cores)) return Crowding::kQuota;
  return team.size() > CPU_COUNT(&cores) ? Crowding::kCores : Crowding::kNone;
}

}  // namespace

std::unique_ptr<Board> Board::create(const Team& team, Watch& watch, Text& why_not) {
  if (team.size() > kMostRanks) {
    why_not = {"it serves at most ", kMostRanks, " ranks"};
    return nullptr;
  }
  const size_t part_size = sizeof(Control) + 3 * kBufferSize + ring_size(team.size()) * team.size();
  const size_t in_use = offsetof(Control, rings) + team.size() * sizeof(Ring);
  auto memory = SharedMemory::share(team, watch, part_size, in_use, why_not);
  if (!memory) return nullptr;
  return std::make_unique<Board>(team, std::move(memory), find_crowding(team, watch));
}

Board::Board(Team team, std::shared_ptr<SharedMemory> memory, Crowding crowding)
    : team_(std::move(team)),
      memory_(std::move(memory)),
      rank_(team_.rank()),
      size_(team_.size()),
      crowding_(crowding),
      box_size_(kBufferSize / size_ / kLinePair * kLinePair) {}

void Board::commit() {
  SharedMemory::commit({buffer(rank_, 0), 3 * kBufferSize});
  is_committed_ = true;
}

size_t Board::ring_size(int64_t ranks) {
  return std::clamp<size_t>(std::bit_floor<size_t>((2 << 20) / ranks), 64 << 10, 256 << 10);
}

Bytes Board::ring_buffer(int64_t sender, int64_t receiver) {
  const size_t size = ring_size(size_);
  return {memory_->part(sender) + sizeof(Control) + 3 * kBufferSize + receiver * size, size};
}

void Board::first_round(Call& call) {
  next_note().signature = call.signature;
  round(call.watch, call.awaits_network ? Crowding::kQuota : crowding_);
  Tally tally(note(0).signature);
  for (int64_t rank = 1; rank < size_; ++rank) tally.add(Tally(note(rank).signature));
  tally.require_agreement();
}

bool Board::peers_are_ready() {
  const uint64_t next = std::max(slot(rank_, 0).round.load(), slot(rank_, 1).round.load()) + 1;
  control(rank_).promised.store(next, std::memory_order_relaxed);
  const auto is_ready = [&](int64_t peer) {
    return control(peer).promised >= next || slot(peer, next).round >= next;
  };
  return Bell::linger(crowding_, [&] { return std::ranges::all_of(team_.others(), is_ready); });
}

void Board::round(Watch& watch, Crowding crowding) {
  ++round_;
  slot(rank_, round_).round = round_;
  bell().ring();

  const auto has_come = [&](int64_t rank) { return slot(rank, round_).round.load() >= round_; };
  int64_t first_missing = 0;
  const auto all_have_come = [&] {
    while (first_missing < size_ && has_come(first_missing)) ++first_missing;
    return first_missing == size_;
  };
  bell().wait(crowding, watch, all_have_come, [&] {
    watch.check(team_, Watch::kWholeTeam, [&] {
      Ranks missing = team_.others();
      std::erase_if(missing, has_come);
      return missing;
    });
  });
}

}  // namespace ddpffi
