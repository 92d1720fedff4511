// What every wait shares: a deadline, and the runtime's interrupt check.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "base/process.h"

namespace ddpffi {

using Clock = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

inline constexpr Millis kDefaultTimeout = std::chrono::minutes(30);
// Long enough to mean "never", short enough to add to a time point.
inline constexpr Millis kForever = std::chrono::hours(24 * 365 * 50);
// The longest that a wait sleeps before it checks for interrupts and failures.
inline constexpr Millis kPollInterval{100};

// A timeout from the ABI: 0 means `fallback`, and a negative one is refused.
Millis timeout_or(int64_t timeout_ms, Millis fallback);
// Reads an environment variable that holds seconds. Returns `fallback` if it is unset or blank.
Millis seconds_from_environment(const char* name, Millis fallback);
// "2.5 s"
std::string describe(Millis duration);

// Milliseconds on the wall clock, rounded up.
int64_t wall_time(std::chrono::system_clock::time_point time = std::chrono::system_clock::now());
// The clock of timeouts, which stands still while the process is stopped, as when a scheduler
// suspends a job. A stop shows as a gap between two readings in the process, so a wait must read it
// at least every few kPollInterval. Its times have their own type, since they lag behind Clock's.
using RunningTime = std::chrono::time_point<struct RunningClock, Clock::duration>;
RunningTime running_time();
// Moves that clock forward.
void advance_running_time(Millis duration);

// It starts at the first expired() or next_sleep(), so a call that never waits reads no clock.
class Deadline {
 public:
  constexpr explicit Deadline(Millis timeout) : timeout_(timeout) {}

  Millis timeout() const { return timeout_; }
  bool expired() {
    const RunningTime then = end();
    return running_time() >= then;
  }
  // How long to sleep now: until the deadline, but at most kPollInterval.
  Millis next_sleep();

 private:
  RunningTime end();

  Millis timeout_;
  RunningTime end_;
};

using InterruptCheck = RuntimeCallback<DdpInterruptCheck>;

void set_interrupt_check(std::shared_ptr<InterruptCheck> check);

// Throws DDP_ERROR_INTERRUPTED if the runtime wants this thread to stop. It is cheap to call often.
// The runtime may call back into the library from its check, so hold no lock.
void poll_interrupt();
// Makes poll_interrupt() do nothing on this thread for `duration`. A duration of 0 cancels this.
void defer_interrupts(Millis duration);

}  // namespace ddpffi
