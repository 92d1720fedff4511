// The processor's cycle counter, for times that every call records. Reading it costs a third of
// what reading Clock does.
#pragma once

#include "base/waiting.h"

namespace ddpffi {

using Ticks = int64_t;

// The counters of two cores may differ slightly, so a later reading can be less than an earlier.
inline Ticks read_ticks() {
#if defined(__x86_64__)
  return static_cast<Ticks>(__builtin_ia32_rdtsc());
#else
  return Clock::now().time_since_epoch().count();
#endif
}

// One moment by both clocks, and the rate between them.
class TickScale {
 public:
  TickScale();

  Ticks ticks() const { return ticks_; }
  Clock::time_point time() const { return time_; }
  Clock::duration length_of(Ticks ticks) const {
    return Clock::duration(static_cast<Clock::rep>(static_cast<double>(ticks) * rate_));
  }

 private:
  Ticks ticks_ = 0;
  Clock::time_point time_;
  double rate_ = 0;
};

}  // namespace ddpffi
