// Lets a group's collectives run one at a time, in the order called, on whichever thread has them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "mesh/watch.h"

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
  // As it is inside a signal handler that a waiting collective ran.
  bool held_by_this_thread() const {
    return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  void wait_for(uint64_t ticket, Watch& watch) {
    while (serving_ != ticket) {
      watch.check(Watch::kKnowsNothing,
                  [&] { return serving_ == ticket ? Ranks() : watch.mesh().others(); });
      std::unique_lock lock(mutex_);
      if (serving_ != ticket) changed_.wait_for(lock, watch.next_sleep());
    }
  }

  std::atomic<uint64_t> next_ticket_{0};
  std::atomic<uint64_t> serving_{0};
  std::atomic<std::thread::id> holder_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ddpffi
