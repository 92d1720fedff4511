#include "base/executor.h"

#include <utility>

#include "base/process.h"

namespace ddpffi {
namespace {

// A delayed job starts once it has been queued for one whole such interval.
constexpr std::chrono::microseconds kDelay{500};
constexpr int kPollsAfterLastJob = 20;
const std::thread::id kNoThread;

}  // namespace

void Executor::start_thread() {
  thread_ = start_library_thread(thread_name_, [state = state_] { state->serve(); });
}

void Executor::start() {
  const std::lock_guard lock(state_->mutex);
  if (!thread_.joinable() && !state_->stopped) start_thread();
}

void Executor::add(std::function<void()>&& job, Schedule schedule) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.stopped) {
    lock.unlock();
    return job();
  }
  if (!thread_.joinable()) start_thread();
  state.jobs.emplace_back(std::move(job), schedule);
  ++state.unfinished;
  const bool must_wake = schedule != kDelayed
                             ? !std::exchange(state.is_urgent, true)
                             : std::exchange(state.polls_left, kPollsAfterLastJob) == 0;
  lock.unlock();
  if (must_wake) state.wanted.notify_one();
}

void Executor::wake() {
  if (idle()) return;
  const std::lock_guard lock(state_->mutex);
  if (!state_->jobs.empty() && !std::exchange(state_->is_urgent, true)) state_->wanted.notify_one();
}

bool Executor::run_next_here(const std::function<bool()>& may_start) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.jobs.empty()) return false;
  bool starts = state.claimed_by == kNoThread && state.jobs[0].second != kOwnThread;
  if (starts) {
    state.claimed_by = std::this_thread::get_id();
    lock.unlock();
    starts = may_start();
    lock.lock();
    if (starts) state.run_next(lock);
    state.claimed_by = kNoThread;
  }
  if (!starts) state.is_urgent = true;
  if (state.is_urgent || state.stopped) state.wanted.notify_one();
  return starts;
}

bool Executor::run_next_nested() {
  std::unique_lock lock(state_->mutex);
  if (state_->jobs.empty()) return false;
  state_->run_next(lock);
  return true;
}

bool Executor::wait_until_idle(Millis timeout) {
  wake();
  std::unique_lock lock(state_->mutex);
  return is_running_here() || state_->emptied.wait_for(lock, timeout, [&] { return idle(); });
}

void Executor::stop(Millis job_timeout) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  state.stopped = true;
  state.wanted.notify_one();
  std::thread thread = std::move(thread_);
  while (thread.joinable() && !idle()) {
    const uint64_t started_before = state.started;
    if (!is_running_here() && state.emptied.wait_for(lock, job_timeout, [&] { return idle(); }))
      break;
    if (state.started == started_before) thread.detach();
  }
  lock.unlock();
  finish_thread(thread);
}

void Executor::State::run_next(std::unique_lock<std::mutex>& lock) {
  std::function<void()> job = std::move(jobs[0].first);
  jobs.pop_front();
  ++started;
  is_urgent = is_urgent && !jobs.empty();
  lock.unlock();
  job();
  // Destroy the job before locking, since releasing its tensors may take Python's lock.
  job = nullptr;
  lock.lock();
  if (--unfinished == 0) emptied.notify_all();
}

void Executor::State::serve() {
  std::unique_lock lock(mutex);
  while (!stopped || unfinished > 0) {
    const bool could_start = !jobs.empty() && claimed_by == kNoThread;
    if (could_start && (is_urgent || stopped)) {
      claimed_by = std::this_thread::get_id();
      run_next(lock);
      claimed_by = kNoThread;
    } else if (polls_left == 0 && (jobs.empty() || is_urgent)) {
      wanted.wait(lock);
    } else {
      const uint64_t started_before = started;
      if (wanted.wait_for(lock, kDelay) == std::cv_status::no_timeout) continue;
      if (could_start && started == started_before) is_urgent = true;
      if (polls_left > 0) --polls_left;
    }
  }
}

}  // namespace ddpffi
