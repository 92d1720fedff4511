// How ranks wait for each other's stores to shared memory: spin, then yield, then sleep.
#pragma once

#include <sched.h>

#include <atomic>

#include "control/watch.h"

namespace ddpffi {

// What limits the time that ranks get on the cores.
enum class Crowding : uint8_t { kNone, kCores, kQuota };

// Lives in shared memory, where it starts as zeros.
class Bell {
 public:
  // After a sequentially consistent store that someone may be waiting for.
  void ring() {
    if (sleepers_.load() != 0) wake_sleepers();
  }

  // Spins and then yields, for as long as that is cheaper than sleeping. Returns `is_ready()`.
  template <class IsReady>
  static bool linger(Crowding crowding, const IsReady& is_ready, const Watch* watch = nullptr) {
    // A rank that shares its core with the one it waits for gains nothing by spinning.
    for (int spins = crowding == Crowding::kNone ? kSpins : 1; spins > 0; --spins) {
      if (is_ready()) return true;
      relax();
    }
    // Under a quota there may be no one to yield to, and the time comes out of the peers' share.
    const auto yield_for = crowding == Crowding::kQuota ? kWakingTakes : kYieldFor;
    const Clock::time_point start = Clock::now();
    if (watch != nullptr) watch->note_wait(start);
    for (auto now = start; now < start + yield_for; now = Clock::now()) {
      if (is_ready()) return true;
      sched_yield();
    }
    return false;
  }

  // The loads of `is_ready` must be sequentially consistent too: either the waiter sees the store,
  // or the ringer sees the waiter.
  template <class IsReady>
  void sleep_unless(const IsReady& is_ready, Millis longest) {
    const Sleeper sleeper(*this);
    if (!is_ready()) sleeper.sleep(longest);
  }

  // Returns once `is_ready()`. Calls `check()` before every sleep.
  template <class IsReady, class Check>
  void wait(Crowding crowding, Watch& watch, const IsReady& is_ready, const Check& check) {
    if (linger(crowding, is_ready, &watch)) return;
    while (!is_ready())
      sleep_unless([&] { return is_ready() || (check(), false); }, watch.next_sleep());
  }

 private:
  static constexpr int kSpins = 400;
  static constexpr std::chrono::microseconds kWakingTakes{30};
  // Waking is small beside a wait that has lasted this long.
  static constexpr std::chrono::microseconds kYieldFor{2000};

  class Sleeper {
   public:
    explicit Sleeper(Bell& bell) : bell_(bell) {
      ++bell.sleepers_;
      rings_seen_ = bell.rings_.load();
    }
    Sleeper(const Sleeper&) = delete;
    Sleeper& operator=(const Sleeper&) = delete;
    ~Sleeper() { --bell_.sleepers_; }

    // Until the bell rings, or has rung since construction.
    void sleep(Millis longest) const;

   private:
    Bell& bell_;
    uint32_t rings_seen_ = 0;
  };

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  void wake_sleepers();

  std::atomic<uint32_t> sleepers_;
  std::atomic<uint32_t> rings_;
};

}  // namespace ddpffi
