#include "base/serial_queue.h"

#include "base/process.h"

namespace ddpffi {
namespace {

thread_local const void* served_state = nullptr;

}  // namespace

void SerialQueue::start_thread() {
  if (thread_.joinable() || state_->stopped) return;
  thread_ = start_library_thread(thread_name_, [state = state_] { serve(*state); });
}

void SerialQueue::start() {
  const std::lock_guard lock(state_->mutex);
  start_thread();
}

void SerialQueue::post(std::function<void()> job) {
  std::unique_lock lock(state_->mutex);
  if (state_->stopped) {
    lock.unlock();
    job();
    return;
  }
  start_thread();
  state_->jobs.push_back(std::move(job));
  state_->changed.notify_one();
}

void SerialQueue::stop() {
  std::unique_lock lock(state_->mutex);
  state_->stopped = true;
  state_->changed.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  finish_thread(thread);
}

void SerialQueue::stop_unless_stuck(std::chrono::milliseconds patience) {
  std::unique_lock lock(state_->mutex);
  state_->stopped = true;
  state_->changed.notify_one();
  while (thread_.joinable() && !is_current_thread()) {
    const uint64_t taken = state_->jobs_taken;
    if (state_->changed.wait_for(lock, patience, [&] { return state_->drained; })) break;
    if (state_->jobs_taken == taken && thread_.joinable()) thread_.detach();
  }
  lock.unlock();
  stop();
}

bool SerialQueue::is_current_thread() const { return served_state == state_.get(); }

void SerialQueue::serve(State& state) {
  served_state = &state;
  for (;;) {
    std::unique_lock lock(state.mutex);
    state.changed.wait(lock, [&] { return state.stopped || !state.jobs.empty(); });
    if (state.jobs.empty()) {
      state.drained = true;
      state.changed.notify_all();
      return;
    }
    ++state.jobs_taken;
    const std::function<void()> job = std::move(state.jobs.front());
    state.jobs.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace ddpffi
