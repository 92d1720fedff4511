// Lets a group's collectives run one at a time, in the order called, on whichever thread has them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "control/team.h"

namespace ddpffi {

class Turns {
 public:
  // Holds the group until destroyed. If the wait for it throws, no later turn ever comes, so the
  // caller must fail the group.
  class Turn {
   public:
    Turn(Turns& turns, uint64_t ticket, Watch& watch) : turns_(turns) {
      if (turns.serving_ != ticket) turns.wait_for(ticket, watch);
      turns.holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      turns_.holder_.store({}, std::memory_order_relaxed);
      if (++turns_.serving_ != turns_.next_ticket_) turns_.wake();
    }

   private:
    Turns& turns_;
  };

  uint64_t take_ticket() { return next_ticket_++; }
  bool idle() const { return serving_ == next_ticket_; }
  // Held or awaited, as it is inside a signal handler that a waiting collective ran.
  bool held_by_this_thread() const {
    return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id() ||
           (waiters_ > 0 && awaited_here == this);
  }
  bool held() const { return holder_.load() != std::thread::id(); }

  void wake() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  struct Waiter {
    explicit Waiter(Turns& awaited) : turns(awaited), outer(std::exchange(awaited_here, &awaited)) {
      ++turns.waiters_;
    }
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter() {
      awaited_here = outer;
      --turns.waiters_;
    }

    Turns& turns;
    const Turns* outer;
  };

  void wait_for(uint64_t ticket, Watch& watch) {
    const Waiter waiter(*this);
    const Logbook::Blocked blocked;
    while (serving_ != ticket) {
      watch.check(watch.group(), Watch::kNobody,
                  [&] { return serving_ == ticket ? Ranks() : watch.group().others(); });
      std::unique_lock lock(mutex_);
      if (serving_ != ticket) changed_.wait_for(lock, watch.next_sleep());
    }
  }

  static inline thread_local const Turns* awaited_here = nullptr;
  // Spares most calls the cost of a thread-local variable.
  std::atomic<int> waiters_{0};
  std::atomic<uint64_t> next_ticket_{0};
  std::atomic<uint64_t> serving_{0};
  std::atomic<std::thread::id> holder_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ddpffi
