// A ticket lock that makes a group's collectives run one at a time, in the order of their calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/scope_exit.h"
#include "control/team.h"
#include "monitor/thread_wait.h"

namespace ddpffi {

class Sequencer {
 public:
  // Waits for the ticket to be served, and holds the sequencer until destroyed. If the wait throws,
  // no later ticket is ever served, so the caller must fail the group.
  class Lease {
   public:
    Lease(Sequencer& sequencer, uint64_t ticket, WaitContext& waiter) : sequencer_(sequencer) {
      if (sequencer.serving_ != ticket) sequencer.wait_for(ticket, waiter);
      sequencer.timeout_.store(waiter.timeout(), std::memory_order_relaxed);
      sequencer.holder_.store(pthread_self(), std::memory_order_relaxed);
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
    return holder_.load(std::memory_order_relaxed) == pthread_self() ||
           (waiters_ > 0 && awaited_here == this);
  }
  bool held() const { return holder() != pthread_t{}; }
  // The thread that runs the current call, or 0, and that call's timeout.
  pthread_t holder() const { return holder_; }
  Millis timeout() const { return timeout_; }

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
    const ThreadWait blocked(ThreadWait::kCollective, waiter.timeout());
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
  std::atomic<pthread_t> holder_{};
  std::atomic<Millis> timeout_{kForever};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ddpffi
