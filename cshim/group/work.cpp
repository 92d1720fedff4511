#include "group/work.h"

#include "collective/request.h"

namespace ddpffi {

void Work::set_message(const Request& request, Logbook& logbook) {
  message_ = &request;
  logbook_ = &logbook;
  logbook.count_message(static_cast<int64_t>(request.any_tensor()->size_in_bytes()));
}

void Work::finish(std::optional<Error> error, int64_t sender) {
  try {
    if (last_step_ && !error) last_step_();
  } catch (...) {
    error = current_error();
    sender = -1;
  }
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  sender_ = sender;
  completed_.store(true, std::memory_order_release);
  std::vector<Callback> callbacks = std::move(callbacks_);
  lock.unlock();
  ended_.notify_all();
  if (callbacks.empty()) return;
  auto call_back = [work = shared_from_this(), callbacks = std::move(callbacks)] {
    for (const Callback& callback : callbacks) work->on_completion(callback);
  };
  notifier_ ? notifier_->post(std::move(call_back)) : call_back();
}

void Work::wait(Millis timeout) {
  if (!wait_for(timeout)) {
    fail(DDP_ERROR_TIMEOUT, "the work is still pending after ", describe(timeout));
  }
}

bool Work::wait_for(Millis timeout) {
  Deadline deadline(timeout);
  const auto doer = has_ended() ? nullptr : doer_.lock();
  if (doer) timeout > Millis(0) ? doer->lend_a_hand(*this, timeout == kForever) : doer->hurry();
  if (!has_ended() && !sleep_until_ended(deadline, doer)) return false;
  if (error_) throw Error(*error_);
  return true;
}

void Work::order_streams_after() {
  if (end_on_gpus_.empty()) wait();
  for (const auto& event : end_on_gpus_) event->precede(cuda()->current_stream(event->device));
}

bool Work::sleep_until_ended(Deadline& deadline, const std::shared_ptr<Doer>& doer) {
  std::optional<Logbook::Blocked> blocked;
  std::optional<Logbook::Awaited> awaited;
  if (message_ == nullptr) {
    blocked.emplace();
  } else if (doer) {
    Clock::time_point never;
    first_awaited_.compare_exchange_strong(never, Clock::now());
    const MessageWait wait{record_of(*message_), message_->op == Op::kSend, message_->root,
                           message_->tag, first_awaited_};
    awaited.emplace(*logbook_, wait, is_moving_);
  }
  while (!has_ended()) {
    std::unique_lock lock(mutex_);
    if (ended_.wait_for(lock, deadline.next_sleep(), [&] { return has_ended(); })) break;
    lock.unlock();
    poll_interrupt();
    if (deadline.expired()) return false;
  }
  return true;
}

void Work::hurry() const {
  if (const auto doer = has_ended() ? nullptr : doer_.lock()) doer->hurry();
}

void Work::wait_until_ended() {
  hurry();
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return has_ended(); });
}

bool Work::is_completed() const {
  hurry();
  return has_ended();
}

int64_t Work::sender() const {
  require(has_ended() && sender_ >= 0, "only a receive that has ended well has a source rank");
  return sender_;
}

void Work::on_completion(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!completed_) {
    callbacks_.push_back(std::move(callback));
    lock.unlock();
    return hurry();
  }
  lock.unlock();
  callback(error_ ? &*error_ : nullptr);
}

}  // namespace ddpffi
