// Notices that other programs keep taking the ranks' cores. Each wait for a peer may then cost a
// time slice, so the ranks should move more between waits.
#pragma once

#include <utility>

#include "base/waiting.h"

namespace ddpffi {

class Contention {
 public:
  // For a wait that would be short if all ranks were running. One long wait can be chance.
  void note_wait(Clock::time_point start, Clock::time_point end) {
    if (end - start < kTimeSlice) return;
    if (start - std::exchange(last_delay_, end) < kOften) until_ = end + kRemembered;
  }
  bool lasts_at(Clock::time_point now) const { return now < until_; }

 private:
  static constexpr std::chrono::microseconds kTimeSlice{1500};
  static constexpr Millis kOften{50};
  static constexpr Millis kRemembered{500};

  Clock::time_point last_delay_;
  Clock::time_point until_;
};

}  // namespace ddpffi
