#include "monitor/ticks.h"

#include <atomic>

namespace ddpffi {
namespace {

struct BothClocks {
  Ticks ticks = 0;
  Clock::time_point time;
};

// The thread may be preempted between two readings, so this takes the closest of several.
BothClocks read_both_clocks() noexcept {
  BothClocks best;
  Ticks least_gap = INT64_MAX;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const Ticks before = read_ticks();
    const Clock::time_point time = Clock::now();
    if (const Ticks gap = read_ticks() - before; gap < least_gap) {
      least_gap = gap;
      best = {before + gap / 2, time};
    }
  }
  return best;
}

const BothClocks clocks_at_load = read_both_clocks();
// Kept once it is exact enough, so that totals never shrink and a later jump of the counter, as
// when a virtual machine moves, does not change it.
std::atomic<double> settled_tick_rate{0};

}  // namespace

TickScale::TickScale() : rate_(settled_tick_rate) {
  const BothClocks now = read_both_clocks();
  ticks_ = now.ticks;
  time_ = now.time;
  if (rate_ > 0 || ticks_ <= clocks_at_load.ticks) return;
  const Clock::duration passed = time_ - clocks_at_load.time;
  rate_ = static_cast<double>(passed.count()) / static_cast<double>(ticks_ - clocks_at_load.ticks);
  if (passed >= std::chrono::seconds(1)) settled_tick_rate = rate_;
}

}  // namespace ddpffi
