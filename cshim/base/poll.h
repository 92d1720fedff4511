// Waiting for a condition that nothing signals, by testing it again and again.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/waiting.h"

namespace ddpffi {

using Micros = std::chrono::microseconds;

// The sleeps between tests. Each is a quarter longer than the one before, up to `longest`.
class Backoff {
 public:
  constexpr explicit Backoff(Micros every = Millis(1)) : Backoff(every, every) {}
  constexpr Backoff(Micros first, Micros longest) : next_(first), longest_(longest) {}

  void sleep() {
    std::this_thread::sleep_for(next_);
    next_ = std::min(next_ * 5 / 4, longest_);
  }

 private:
  Micros next_;
  Micros longest_;
};

// Calls `is_done` until it returns true or the deadline expires, and returns its last result. It is
// called at least once, and may end the wait by throwing: a wait that the user can interrupt calls
// poll_interrupt() there. `backoff` is anything that has a sleep().
template <typename IsDone, typename Sleeper = Backoff>
bool poll_until(Deadline& deadline, const IsDone& is_done, Sleeper backoff = Sleeper()) {
  while (!is_done()) {
    if (deadline.expired()) return false;
    backoff.sleep();
  }
  return true;
}

template <typename IsDone, typename Sleeper = Backoff>
bool poll_until(Millis timeout, const IsDone& is_done, Sleeper backoff = Sleeper()) {
  Deadline deadline(timeout);
  return poll_until(deadline, is_done, std::move(backoff));
}

}  // namespace ddpffi
