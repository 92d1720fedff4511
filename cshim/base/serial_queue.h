// Runs jobs one after another on a thread that starts with the first of them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace ddpffi {

class SerialQueue {
 public:
  explicit SerialQueue(const char* thread_name) : thread_name_(thread_name) {}
  SerialQueue(const SerialQueue&) = delete;
  SerialQueue& operator=(const SerialQueue&) = delete;
  ~SerialQueue() { stop(); }

  // Starts the thread now, so that no later post() can fail to.
  void start();
  // A job must not throw. After stop() it runs on the calling thread.
  void post(std::function<void()> job);
  // Runs what is queued and ends the thread. A job may call this, or destroy the queue.
  void stop();
  // The same, but once a job has taken `patience`, leaves the thread to end by itself. For jobs
  // that own all they use.
  void stop_unless_stuck(std::chrono::milliseconds patience);
  bool is_current_thread() const;

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
    bool stopped = false;
    uint64_t jobs_taken = 0;
    bool drained = false;
  };

  // With the lock held.
  void start_thread();
  static void serve(State& state);

  const char* thread_name_;
  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread thread_;
};

}  // namespace ddpffi
