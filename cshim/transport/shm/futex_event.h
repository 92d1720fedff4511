// How ranks wait for each other's stores to shared memory: spin, then yield, then sleep.
#pragma once

#include <atomic>

#include "base/scope_exit.h"
#include "base/spinning.h"
#include "control/wait_context.h"

namespace ddpffi {

// Whether too few cores, or a CPU quota, keep the ranks from all running at once.
enum class Oversubscription : uint8_t { kNone, kCores, kQuota };

// Lives in shared memory, where it starts as zeros.
class FutexEvent {
 public:
  // Call after a sequentially consistent store that another thread may be waiting for.
  void notify() {
    if (sleepers_.load() != 0) wake_sleepers();
  }

  // Spins and then yields, for as long as that is cheaper than sleeping. Returns `is_ready()`.
  template <class IsReady>
  static bool spin_wait(Oversubscription oversubscription, const IsReady& is_ready,
                        const WaitContext* waiter = nullptr) {
    // A rank that shares its core with the one it waits for gains nothing by spinning.
    for (int spins = oversubscription == Oversubscription::kNone ? kSpins : 1; spins > 0; --spins) {
      if (is_ready()) return true;
      relax();
    }
    // Under a quota there may be no one to yield to, and the time comes out of the peers' share.
    const auto yield_for = oversubscription == Oversubscription::kQuota ? kWakeUpTime : kYieldFor;
    if (waiter != nullptr) waiter->note_wait(Clock::now());
    return spinning_of_this_thread().spin(yield_for, is_ready);
  }

  // The loads of `is_ready` must be sequentially consistent too, so that either the waiter sees the
  // store or the notifier sees the waiter.
  template <class IsReady>
  void sleep_unless(const IsReady& is_ready, Millis longest) {
    ++sleepers_;
    const ScopeExit awake([this] { --sleepers_; });
    const uint32_t epoch = epoch_.load();
    if (!is_ready()) sleep(epoch, longest);
  }

  // Returns once `is_ready()`. Calls `check()` before every sleep.
  template <class IsReady, class Check>
  void wait(Oversubscription oversubscription, WaitContext& waiter, const IsReady& is_ready,
            const Check& check) {
    if (spin_wait(oversubscription, is_ready, &waiter)) return;
    while (!is_ready())
      sleep_unless([&] { return is_ready() || (check(), false); }, waiter.next_sleep());
  }

 private:
  static constexpr int kSpins = 400;
  static constexpr std::chrono::microseconds kWakeUpTime{30};
  // After a wait this long, the time to wake from a sleep no longer matters.
  static constexpr std::chrono::microseconds kYieldFor{2000};

  static Spinning& spinning_of_this_thread();
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  // Returns at once if wake_sleepers() has run since `epoch` was read.
  void sleep(uint32_t epoch, Millis longest);
  void wake_sleepers();

  std::atomic<uint32_t> sleepers_;
  std::atomic<uint32_t> epoch_;
};

}  // namespace ddpffi
