// What every wait shares: a deadline, and the host's interrupt check.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "base/host_callback.h"

namespace ddpffi {

using Clock = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

inline constexpr Millis kDefaultTimeout = std::chrono::minutes(30);
// Long enough to mean "never", short enough to add to a time point.
inline constexpr Millis kForever = std::chrono::hours(24 * 365 * 50);
// The longest that a wait sleeps before it looks around.
inline constexpr Millis kPollInterval{100};

// A timeout from the ABI: 0 means `fallback`, and a negative one is refused.
Millis timeout_or(int64_t timeout_ms, Millis fallback);
// A variable that holds a number of seconds, or `fallback` if it is unset or blank.
Millis seconds_from_environment(const char* name, Millis fallback);
// "2.5 s"
std::string describe(Millis duration);

// Its clock starts at the first question, so that a call which never waits never reads the time.
class Deadline {
 public:
  constexpr explicit Deadline(Millis timeout) : timeout_(timeout) {}

  Millis timeout() const { return timeout_; }
  bool expired() {
    const Clock::time_point then = end();
    return Clock::now() >= then;
  }
  // How long to sleep now: until the deadline, but at most kPollInterval.
  Millis next_sleep();

 private:
  Clock::time_point end();

  Millis timeout_;
  Clock::time_point end_;
};

using InterruptCheck = HostCallback<DdpInterruptCheck>;

void set_interrupt_check(std::shared_ptr<InterruptCheck> check);

// Throws DDP_ERROR_INTERRUPTED if the host wants this thread to stop. Cheap to call often. The host
// may call back into the library from its check, so hold no lock.
void poll_interrupt();
// For that long, the interrupt check is not asked on this thread. 0 ends that.
void put_off_interrupts(Millis duration);

}  // namespace ddpffi
