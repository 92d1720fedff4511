// Decides whether a wait starts by spinning, from how the last waits went.
//
// Spinning saves a wake-up if the wait is short. It wastes the core if the peer is far away, and
// loses a whole time slice if it yields to a busy program. So after each spin that has not paid
// off, twice as many waits sleep at once.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "base/waiting.h"

namespace ddpffi {

// Any thread may use it. A lost update only changes which waits spin.
class Spinning {
 public:
  // Calls `is_done` and yields by turns, for `longest` or not at all. Returns its last result.
  template <class IsDone>
  bool spin(Clock::duration longest, const IsDone& is_done) {
    if (const int skips = skips_.load(std::memory_order_relaxed); skips > 0) {
      skips_.store(skips - 1, std::memory_order_relaxed);
      return false;
    }
    if (is_done()) return true;
    const Clock::time_point end = Clock::now() + longest;
    bool has_ended = false;
    bool is_in_time = true;
    while (!has_ended && is_in_time) {
      sched_yield();
      is_in_time = Clock::now() < end;
      has_ended = is_done();
    }
    const int penalty = penalty_.load(std::memory_order_relaxed);
    skips_.store(is_in_time ? 0 : penalty, std::memory_order_relaxed);
    penalty_.store(is_in_time ? penalty / 2 : std::min(2 * penalty + 1, kMaxSkips),
                   std::memory_order_relaxed);
    return has_ended;
  }

 private:
  static constexpr int kMaxSkips = 63;

  std::atomic<int> skips_{0};
  std::atomic<int> penalty_{0};
};

}  // namespace ddpffi
