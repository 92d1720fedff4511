// The result of a call that blocks, and so runs on a helper thread. Its caller waits in short
// sleeps, between which it can notice an interrupt, a timeout or a lost rank.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>

#include "base/process.h"
#include "base/waiting.h"

namespace ddpffi {

template <class Value = void>
class Future {
 public:
  Future() = default;
  Future(Future&&) noexcept = default;
  ~Future() {
    if (thread_.joinable()) is_ready() ? thread_.join() : thread_.detach();
  }

  // Returns a job, such as an Executor takes, that makes `call` and stores its result or exception.
  // The job may outlive the future. A future has only one job.
  template <class Call>
  auto package(Call call) {
    return [state = state_, call = std::move(call)]() mutable { state->run(call); };
  }
  // Makes `call` on a new thread. If the future is destroyed first, the thread is left to end by
  // itself, so `call` must own all that it uses.
  template <class Call>
  void start(const char* thread_name, Call call) {
    thread_ = start_library_thread(thread_name, package(std::move(call)));
  }

  bool is_ready() const { return state_->is_ready; }
  // Sleeps until the result is ready, but at most `longest` or until wake(). Returns is_ready().
  bool wait_for(Millis longest) const {
    std::unique_lock lock(state_->mutex);
    if (!is_ready()) state_->changed.wait_for(lock, longest);
    return is_ready();
  }
  void wake() const { state_->changed.notify_all(); }
  // Returns the result, or throws the call's exception. Call it once, when the result is ready.
  Value get() {
    if (state_->error) std::rethrow_exception(state_->error);
    if constexpr (!std::is_void_v<Value>) return std::move(state_->value);
  }

 private:
  struct State {
    template <class Call>
    void run(Call& call) {
      try {
        if constexpr (std::is_void_v<Value>) {
          call();
        } else {
          value = call();
        }
      } catch (...) {
        error = std::current_exception();
      }
      const std::lock_guard lock(mutex);
      is_ready = true;
      changed.notify_all();
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<bool> is_ready{false};
    std::conditional_t<std::is_void_v<Value>, std::nullptr_t, Value> value{};
    std::exception_ptr error;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread thread_;
};

}  // namespace ddpffi
