#include "transport/shm/segment.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/cgroup.h"

namespace ddpffi {
namespace {

struct CpuLimits {
  auto fields() { return std::tie(affinity, quotas); }
  std::string affinity;
  std::vector<CpuQuota> quotas;
};

// A launcher may have bound each rank to a core of its own, or put each under a quota of its own,
// so count what all have together.
Oversubscription find_oversubscription(const Team& team, WaitContext& waiter) {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  const CpuLimits mine{{reinterpret_cast<const char*>(&cores), sizeof cores}, cpu_quotas()};
  std::map<int64_t, int64_t> ranks_under;
  int64_t tightest = INT64_MAX;
  for (const CpuLimits& limits : team.exchange(mine, waiter)) {
    cpu_set_t theirs{};
    limits.affinity.copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    CPU_OR(&cores, &cores, &theirs);
    for (const auto [cgroup, millicores] : limits.quotas) {
      if (1000 * ++ranks_under[cgroup] > millicores) tightest = std::min(tightest, millicores);
    }
  }
  if (tightest < 1000 * CPU_COUNT(&cores)) return Oversubscription::kQuota;
  return team.size() > CPU_COUNT(&cores) ? Oversubscription::kCores : Oversubscription::kNone;
}

}  // namespace

std::unique_ptr<Segment> Segment::create(const Team& team, WaitContext& waiter, Text& why_not) {
  if (team.size() > kMaxRanks) {
    why_not = {"it serves at most ", kMaxRanks, " ranks"};
    return nullptr;
  }
  const size_t part_size =
      sizeof(Control) + 3 * buffer_size_for(team.size()) + ring_size(team.size()) * team.size();
  const size_t in_use = offsetof(Control, rings) + team.size() * sizeof(Ring);
  auto memory = SharedMemory::share(team, waiter, part_size, in_use, why_not);
  if (!memory) return nullptr;
  return std::make_unique<Segment>(team, std::move(memory), find_oversubscription(team, waiter));
}

Segment::Segment(Team team, std::shared_ptr<SharedMemory> memory, Oversubscription oversubscription)
    : team_(std::move(team)),
      memory_(std::move(memory)),
      rank_(team_.rank()),
      size_(team_.size()),
      oversubscription_(oversubscription),
      buffer_size_(buffer_size_for(size_)),
      pair_buffer_size_(buffer_size_ / size_ / kLinePair * kLinePair) {}

void Segment::reserve(size_t& reserved, size_t size, size_t offset, size_t capacity,
                      int64_t count) {
  size = std::min(std::bit_ceil(size), capacity);
  std::byte* first = memory_->part(rank_) + sizeof(Control) + offset;
  for (int64_t index = 0; index < count; ++index) {
    // A rank has no pair buffer with itself.
    if (offset == 0 || index != rank_) SharedMemory::commit({first + index * capacity, size});
  }
  reserved = size;
}

size_t Segment::buffer_size_for(int64_t ranks) {
  return std::clamp<size_t>(std::bit_floor<size_t>((32 << 20) / ranks), 1 << 20, 8 << 20);
}

size_t Segment::ring_size(int64_t ranks) {
  return std::clamp<size_t>(std::bit_floor<size_t>((8 << 20) / ranks), 64 << 10, 4 << 20);
}

Bytes Segment::ring_buffer(int64_t sender, int64_t receiver) {
  const size_t size = ring_size(size_);
  return {memory_->part(sender) + sizeof(Control) + 3 * buffer_size_ + receiver * size, size};
}

void Segment::first_round(Call& call) {
  next_header().signature = call.signature;
  next_header().is_contended = 0;
  round(call.waiter, call.awaits_network ? Oversubscription::kQuota : oversubscription_);
  if (!call.awaits_network) call.waiter.note_arrival();
  Tally tally(header(0).signature);
  for (int64_t rank = 1; rank < size_; ++rank) tally.add(Tally(header(rank).signature));
  tally.require_agreement();
}

uint64_t Segment::promise_round() {
  const uint64_t next = round_ + 1;
  // A second store would take the cache line from the peers again.
  if (promised_ != next) {
    promised_.store(next, std::memory_order_relaxed);
    control(rank_).promised.store(next, std::memory_order_relaxed);
  }
  return next;
}

bool Segment::peers_are_ready() {
  const uint64_t next = promise_round();
  const auto is_ready = [&](int64_t peer) {
    return control(peer).promised >= next || slot(peer, next).round >= next;
  };
  return FutexEvent::spin_wait(oversubscription_,
                               [&] { return std::ranges::all_of(team_.others(), is_ready); });
}

bool Segment::is_contended() {
  for (int64_t rank = 0; rank < size_; ++rank) {
    if (header(rank).is_contended != 0) return true;
  }
  return false;
}

// All ranks have about as much to do in such a round.
void Segment::round(WaitContext& waiter) {
  const Clock::time_point start = Clock::now();
  const bool is_contended = contention_.lasts_at(start);
  next_header().is_contended = is_contended ? 1 : 0;
  round(waiter, is_contended && !oversubscribed() ? Oversubscription::kQuota : oversubscription_);
  contention_.note_wait(start, Clock::now());
}

void Segment::round(WaitContext& waiter, Oversubscription oversubscription) {
  const uint64_t next = round_ + 1;
  round_.store(next, std::memory_order_relaxed);
  slot(rank_, next).round = next;
  event().notify();

  const auto has_arrived = [&](int64_t rank) { return slot(rank, next).round.load() >= next; };
  int64_t first_missing = 0;
  const auto all_have_arrived = [&] {
    while (first_missing < size_ && has_arrived(first_missing)) ++first_missing;
    return first_missing == size_;
  };
  event().wait(oversubscription, waiter, all_have_arrived, [&] {
    waiter.check(team_, WaitContext::kWholeTeam, [&] {
      Ranks missing = team_.others();
      std::erase_if(missing, has_arrived);
      return missing;
    });
  });
}

}  // namespace ddpffi
