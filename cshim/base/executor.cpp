#include "group/backlog.h"

#include "base/process.h"

namespace ddpffi {
namespace {

constexpr std::chrono::microseconds kBetweenLooks{500};
constexpr int kLooksAfterLastJob = 20;
const std::thread::id kNoThread;

}  // namespace

void Backlog::add(std::function<void()>&& job, Pace pace) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.stopped) {
    lock.unlock();
    return job();
  }
  if (!thread_.joinable()) {
    thread_ = start_library_thread(thread_name_, [shared = state_] { shared->serve(); });
  }
  state.jobs.emplace_back(std::move(job), pace);
  ++state.unfinished;
  const bool must_wake = pace != kSoon ? !std::exchange(state.is_urgent, true)
                                       : std::exchange(state.looks_left, kLooksAfterLastJob) == 0;
  lock.unlock();
  if (must_wake) state.wanted.notify_one();
}

void Backlog::hurry() {
  if (idle()) return;
  const std::lock_guard lock(state_->mutex);
  if (!state_->jobs.empty() && !std::exchange(state_->is_urgent, true)) state_->wanted.notify_one();
}

bool Backlog::run_next_here(const std::function<bool()>& may_start) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.jobs.empty()) return false;
  bool starts = state.claimed_by == kNoThread && state.jobs[0].second != kOnOwnThread;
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

bool Backlog::run_next_inside() {
  std::unique_lock lock(state_->mutex);
  if (state_->jobs.empty()) return false;
  state_->run_next(lock);
  return true;
}

bool Backlog::is_running_here() const {
  return state_->claimed_by.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

bool Backlog::wait_until_idle(Millis timeout) {
  hurry();
  std::unique_lock lock(state_->mutex);
  return is_running_here() || state_->emptied.wait_for(lock, timeout, [&] { return idle(); });
}

void Backlog::stop() {
  std::unique_lock lock(state_->mutex);
  state_->stopped = true;
  state_->wanted.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable() && is_running_here()) thread.detach();
  finish_thread(thread);
}

void Backlog::State::run_next(std::unique_lock<std::mutex>& lock) {
  std::function<void()> job = std::move(jobs[0].first);
  jobs.pop_front();
  ++started;
  is_urgent = is_urgent && !jobs.empty();
  lock.unlock();
  job();
  // Letting its tensors go is part of the job: that may take Python's lock.
  job = nullptr;
  lock.lock();
  if (--unfinished == 0) emptied.notify_all();
}

void Backlog::State::serve() {
  std::unique_lock lock(mutex);
  while (!stopped || unfinished > 0) {
    const bool could_start = !jobs.empty() && claimed_by == kNoThread;
    if (could_start && (is_urgent || stopped)) {
      claimed_by = std::this_thread::get_id();
      run_next(lock);
      claimed_by = kNoThread;
    } else if (looks_left == 0 && (jobs.empty() || is_urgent)) {
      wanted.wait(lock);
    } else {
      const uint64_t started_before = started;
      if (wanted.wait_for(lock, kBetweenLooks) == std::cv_status::no_timeout) continue;
      if (could_start && started == started_before) is_urgent = true;
      if (looks_left > 0) --looks_left;
    }
  }
}

}  // namespace ddpffi
