// Jobs that run one after another: on a thread of their own, or on one that waits for them anyway.
//
// Waking a thread takes far longer than a small call does. So a job may be left lying for a moment,
// in case its caller comes to wait for it. The thread takes over whatever nobody has.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "base/waiting.h"

namespace ddpffi {

class Backlog {
 public:
  enum Pace : uint8_t {
    // Within a millisecond, unless a waiter runs it first.
    kSoon,
    // At once, but a waiter may still be quicker.
    kAtOnce,
    kOnOwnThread,
  };

  explicit Backlog(const char* thread_name) : thread_name_(thread_name) {}
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  ~Backlog() { stop(); }

  // A job must not throw. After stop() it runs on the calling thread. If this throws, it is not
  // taken.
  void add(std::function<void()>&& job, Pace pace);
  // Nobody is coming to run what lies here.
  void hurry();
  // Runs the next job on this thread, if it can and `may_start` agrees. Else it hurries.
  bool run_next_here(const std::function<bool()>& may_start);
  // From inside a job: runs the next one, if there is any.
  bool run_next_inside();
  bool is_running_here() const;

  // Whether no job is waiting or running.
  bool idle() const { return state_->unfinished == 0; }
  bool wait_until_idle(Millis timeout);
  // Runs what is left and ends the thread. A job may call this, or destroy the backlog.
  void stop();

 private:
  struct State {
    void serve();
    // With the lock held, and `is_claimed` set by this thread.
    void run_next(std::unique_lock<std::mutex>& lock);

    std::mutex mutex;
    std::condition_variable wanted;
    std::condition_variable emptied;
    std::deque<std::pair<std::function<void()>, Pace>> jobs;
    std::atomic<int64_t> unfinished{0};
    uint64_t started = 0;
    // Some thread runs a job, or is about to.
    std::atomic<std::thread::id> claimed_by;
    bool is_urgent = false;
    // How many more times the thread will look by itself before it has to be woken.
    int looks_left = 0;
    bool stopped = false;
  };

  const char* thread_name_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread thread_;
};

}  // namespace ddpffi
