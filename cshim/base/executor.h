// A queue of jobs that run one at a time, in order, on a thread that starts with the first of them.
//
// Waking a thread takes far longer than a small collective does. So a job may also be run by a
// thread that would otherwise wait for it, and may be delayed for a moment to allow that.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "base/waiting.h"

namespace ddpffi {

class Executor {
 public:
  // When the executor's thread starts a job, and whether run_next_here may do so first.
  enum Schedule : uint8_t {
    // Within a millisecond, unless run_next_here has run it.
    kDelayed,
    // The thread is woken at once, but run_next_here may still be quicker.
    kImmediate,
    // The thread is woken at once, and run_next_here leaves the job to it.
    kOwnThread,
  };

  explicit Executor(const char* thread_name) : thread_name_(thread_name) {}
  ~Executor() { stop(); }

  // Starts the thread now, so that no later add() fails for lack of one.
  void start();
  // A job must not throw. After stop() it runs on the calling thread. If add() throws, the job has
  // not been queued.
  void add(std::function<void()>&& job, Schedule schedule = kOwnThread);
  // Makes the executor's thread start the delayed jobs now.
  void wake();
  // Runs the next job on the calling thread, if no other is running and `may_start` returns true.
  // Otherwise it wakes the executor's thread and returns false.
  bool run_next_here(const std::function<bool()>& may_start);
  // Only from inside a job: runs the next one. Returns false if there is none.
  bool run_next_nested();
  // Whether the calling thread is inside one of the jobs.
  bool is_running_here() const {
    return state_->claimed_by.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  // Whether no job is queued or running.
  bool idle() const { return state_->unfinished == 0; }
  bool wait_until_idle(Millis timeout);
  // Runs the queued jobs and ends the thread. A job may call this, or destroy the executor. If one
  // job takes `job_timeout`, the thread is left to end by itself, so the jobs must own all they
  // use.
  void stop(Millis job_timeout = kForever);

 private:
  struct State {
    void serve();
    // The caller holds the lock, and has set `claimed_by`.
    void run_next(std::unique_lock<std::mutex>& lock);

    std::mutex mutex;
    std::condition_variable wanted;
    std::condition_variable emptied;
    std::deque<std::pair<std::function<void()>, Schedule>> jobs;
    std::atomic<int64_t> unfinished{0};
    uint64_t started = 0;
    // The thread that runs a job, or is about to.
    std::atomic<std::thread::id> claimed_by;
    // The executor's thread is to start the queued jobs without delay.
    bool is_urgent = false;
    // How many more times the thread wakes by itself. Until then, a delayed job needs no wake-up.
    int polls_left = 0;
    bool stopped = false;
  };

  // The caller holds the lock.
  void start_thread();

  const char* thread_name_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread thread_;
};

}  // namespace ddpffi
