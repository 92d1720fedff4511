#include "base/waiting.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace ddpffi {
namespace {

using CheckSlot = ProcessWide<std::shared_ptr<InterruptCheck>>;

thread_local std::optional<Deadline> deferral;

}  // namespace

Millis timeout_or(int64_t timeout_ms, Millis fallback) {
  require(timeout_ms >= 0, "a timeout cannot be negative, but is ", timeout_ms, " ms");
  return timeout_ms == 0 ? fallback : std::min(Millis(timeout_ms), kForever);
}

Millis seconds_from_environment(const char* name, Millis fallback) {
  const char* value = getenv(name);
  std::istringstream text(value != nullptr ? value : "");
  if ((text >> std::ws).eof()) return fallback;
  double seconds = 0;
  if (!(text >> seconds) || !(text >> std::ws).eof() || seconds < 0) {
    fail(DDP_ERROR_INVALID_ARGUMENT, name, " must be a number of seconds, but is ",
         quote(text.str()));
  }
  return std::chrono::ceil<Millis>(
      std::min<std::chrono::duration<double>>(std::chrono::duration<double>(seconds), kForever));
}

std::string describe(Millis duration) {
  return concat(std::chrono::duration<double>(duration).count(), " s");
}

Clock::time_point Deadline::end() {
  if (end_ == Clock::time_point()) end_ = Clock::now() + timeout_;
  return end_;
}

Millis Deadline::next_sleep() {
  return std::clamp(std::chrono::ceil<Millis>(end() - Clock::now()), Millis(0), kPollInterval);
}

void set_interrupt_check(std::shared_ptr<InterruptCheck> check) { CheckSlot::lock()->swap(check); }

void defer_interrupts(Millis duration) { deferral = Deadline(duration); }

void poll_interrupt() {
  thread_local Clock::time_point next_poll;
  if (on_library_thread() || (deferral && !deferral->expired()) || Clock::now() < next_poll) return;
  const std::shared_ptr<InterruptCheck> check = *CheckSlot::lock();
  if (check && (*check)() != 0) fail(DDP_ERROR_INTERRUPTED, "interrupted");
  next_poll = Clock::now() + kPollInterval / 2;
}

}  // namespace ddpffi
