#include "base/waiting.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/variables.h"

namespace ddpffi {
namespace {

using CheckSlot = ProcessWide<std::shared_ptr<InterruptCheck>>;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is initialised at compile time.
constinit thread_local Clock::time_point deferred_until;

// Both change only under the lock of ProcessWide<ClockUpdate>.
struct ClockUpdate {};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is initialised at compile time.
constinit std::atomic<Clock::time_point> last_reading;
std::atomic<Clock::duration> time_stopped;

}  // namespace

Millis timeout_or(int64_t timeout_ms, Millis fallback) {
  require(timeout_ms >= 0, "a timeout cannot be negative, but is ", timeout_ms, " ms");
  return timeout_ms == 0 ? fallback : std::min(Millis(timeout_ms), kForever);
}

Millis seconds_from_environment(const char* name, Millis fallback) {
  const std::optional<std::string> value = variable(name);
  if (!value) return fallback;
  auto text = in_classic_locale(std::istringstream(*value));
  double seconds = 0;
  if (!(text >> seconds) || !text.eof() || seconds < 0) {
    fail(DDP_ERROR_INVALID_ARGUMENT, name, " must be a number of seconds, but is ", quote(*value));
  }
  return std::chrono::ceil<Millis>(
      std::min<std::chrono::duration<double>>(std::chrono::duration<double>(seconds), kForever));
}

std::string describe(Millis duration) {
  return concat(std::chrono::duration<double>(duration).count(), " s");
}

int64_t wall_time(std::chrono::system_clock::time_point time) {
  return std::chrono::ceil<Millis>(time.time_since_epoch()).count();
}

RunningTime running_time() {
  constexpr Clock::duration kLongestGap = 5 * kPollInterval;
  const Clock::duration stopped = time_stopped;
  Clock::time_point now = Clock::now();
  // The second test fails if the process was stopped between the two lines above.
  if (now - last_reading.load() < kPollInterval / 4 && time_stopped.load() == stopped) {
    return RunningTime(now.time_since_epoch() - stopped);
  }
  const auto lock = ProcessWide<ClockUpdate>::lock();
  now = Clock::now();
  const Clock::time_point last = last_reading;
  if (last != Clock::time_point() && now - last > kLongestGap) {
    time_stopped = time_stopped.load() + (now - last - kLongestGap);
  }
  last_reading = now;
  return RunningTime(now.time_since_epoch() - time_stopped.load());
}

void advance_running_time(Millis duration) {
  // With this limit and kForever, the clock cannot overflow.
  const auto lock = ProcessWide<ClockUpdate>::lock();
  require(duration >= Millis(0) && duration <= kForever &&
              duration - time_stopped.load() <= 2 * kForever,
          "timeouts cannot advance by ", duration.count(), " ms");
  time_stopped = time_stopped.load() - duration;
}

RunningTime Deadline::end() {
  if (end_ == RunningTime()) end_ = running_time() + timeout_;
  return end_;
}

Millis Deadline::next_sleep() {
  return std::clamp(std::chrono::ceil<Millis>(end() - running_time()), Millis(0), kPollInterval);
}

void set_interrupt_check(std::shared_ptr<InterruptCheck> check) { CheckSlot::lock()->swap(check); }

void defer_interrupts(Millis duration) {
  deferred_until = duration == Millis(0) ? Clock::time_point() : Clock::now() + duration;
}

void poll_interrupt() {
  thread_local Clock::time_point next_poll;
  if (on_library_thread() || Clock::now() < std::max(deferred_until, next_poll)) return;
  const std::shared_ptr<InterruptCheck> check = *CheckSlot::lock();
  if (check && (*check)() != 0) fail(DDP_ERROR_INTERRUPTED, "interrupted");
  next_poll = Clock::now() + kPollInterval / 2;
}

}  // namespace ddpffi
