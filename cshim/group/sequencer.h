// A ticket lock that makes a group's collectives run one at a time, in the order of their calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/scope_exit.h"
#include "control/team.h"

namespace ddpffi {

class Sequencer {
 public:
  // Waits for the ticket to be served, and holds the sequencer until destroyed. If the wait throws,
  // no later ticket is ever served, so the caller must fail the group.
  class Lease {
   public:
    Lease(Sequencer& sequencer, uint64_t ticket, WaitContext& waiter) : sequencer_(sequencer) {
      if (sequencer.serving_ != ticket) sequencer.wait_for(ticket, waiter);
      sequencer.holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      sequencer_.holder_.store({}, std::memory_order_relaxed);
      if (++sequencer_.serving_ != sequencer_.next_ticket_) sequencer_.wake();
    }

   private:
    Sequencer& sequencer_;
  };

  uint64_t take_ticket() { return next_ticket_++; }
  bool idle() const { return serving_ == next_ticket_; }
  // Also true while this thread waits for the sequencer, since that wait may run a signal handler.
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
  void wait_for(uint64_t ticket, WaitContext& waiter) {
    const Sequencer* outer = std::exchange(awaited_here, this);
    ++waiters_;
    const ScopeExit done([&] {
      awaited_here = outer;
      --waiters_;
    });
    const CallLog::Blocked blocked;
    while (serving_ != ticket) {
      waiter.check(waiter.group(), WaitContext::kNobody,
                   [&] { return serving_ == ticket ? Ranks() : waiter.group().others(); });
      std::unique_lock lock(mutex_);
      if (serving_ != ticket) changed_.wait_for(lock, waiter.next_sleep());
    }
  }

  static inline thread_local const Sequencer* awaited_here = nullptr;
  // While this is 0, calls skip reading the thread-local variable, which is slower.
  std::atomic<int> waiters_{0};
  std::atomic<uint64_t> next_ticket_{0};
  std::atomic<uint64_t> serving_{0};
  std::atomic<std::thread::id> holder_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ddpffi
