#include "group/work.h"

namespace ddpffi {

void Work::finish(std::optional<Error> error, int64_t sender) {
  try {
    if (last_step_ && !error) last_step_();
  } catch (...) {
    error = current_error();
    sender = -1;
  }
  std::unique_lock lock(mutex_);
  completed_ = true;
  error_ = std::move(error);
  sender_ = sender;
  std::vector<Callback> callbacks = std::move(callbacks_);
  lock.unlock();
  ended_.notify_all();
  if (callbacks.empty()) return;
  notifier_->post([work = shared_from_this(), callbacks = std::move(callbacks)] {
    for (const Callback& callback : callbacks) work->on_completion(callback);
  });
}

void Work::wait(Millis timeout) {
  if (!wait_for(timeout)) {
    fail(DDP_ERROR_TIMEOUT, "the work is still pending after ", describe(timeout));
  }
}

bool Work::wait_for(Millis timeout) {
  Deadline deadline(timeout);
  std::unique_lock lock(mutex_);
  while (!ended_.wait_for(lock, deadline.next_sleep(), [&] { return completed_; })) {
    lock.unlock();
    poll_interrupt();
    if (deadline.expired()) return false;
    lock.lock();
  }
  if (error_) throw Error(*error_);
  return true;
}

void Work::wait_until_ended() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return completed_; });
}

bool Work::is_completed() const {
  const std::lock_guard lock(mutex_);
  return completed_;
}

int64_t Work::sender() const {
  const std::lock_guard lock(mutex_);
  require(sender_ >= 0, "only a receive that has ended well has a source rank");
  return sender_;
}

void Work::on_completion(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!completed_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(error_ ? &*error_ : nullptr);
}

}  // namespace ddpffi
