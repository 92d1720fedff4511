#include "work/work.h"

#include "collective/request.h"
#include "monitor/thread_wait.h"

namespace ddpffi {

void Work::set_message(const Request& request, CallLog& call_log) {
  message_ = &request;
  call_log_ = &call_log;
  call_log.count_message(static_cast<int64_t>(request.any_tensor()->size_in_bytes()));
  posted_at_ = read_ticks();
}

void Work::note_moving() {
  matched_at_.store(read_ticks(), std::memory_order_relaxed);
  is_moving_ = true;
}

void Work::log_message(int64_t sender) noexcept try {
  const CallTimes times{0, posted_at_, posted_at_, matched_at_, read_ticks()};
  call_log_->end_message(
      {message_->name(), static_cast<int64_t>(message_->any_tensor()->size_in_bytes()),
       sender >= 0 ? sender : message_->root, message_->tag, times.completed(0)});
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the work must still end.
}

void Work::report_to(std::shared_ptr<UnreportedFailures> unreported) {
  const std::lock_guard lock(mutex_);
  unreported_ = std::move(unreported);
  record_unreported_failure();
}

void Work::record_unreported_failure() {
  if (!error_ || !unreported_) return;
  // A receive that no message came for has lost nothing.
  const bool is_unmatched_receive = message_ != nullptr && message_->op == Op::kRecv &&
                                    !is_moving_ && error_->code() != DDP_ERROR_MISMATCH;
  if (has_delivering_callback_) {
    unreported_->note_reported(*error_, this);
  } else if (!is_unmatched_receive) {
    unreported_->add(is_dropped_ ? nullptr : this, *error_);
  }
}

void Work::note_reported() {
  const std::lock_guard lock(mutex_);
  if (error_ && unreported_) unreported_->note_reported(*error_, this);
}

void Work::drop() {
  const std::lock_guard lock(mutex_);
  is_dropped_ = true;
  if (error_ && unreported_) unreported_->note_dropped(this);
}

void Work::start_timeout() {
  RunningTime never;
  timeout_start_.compare_exchange_strong(never, running_time());
}

std::optional<RunningTime> Work::timeout_start() const {
  const RunningTime start = timeout_start_;
  return start == RunningTime() ? std::nullopt : std::optional(start);
}

void Work::finish(std::optional<Error> error, int64_t sender) {
  if (last_step_ && !error) {
    is_moving_ = true;
    error = catch_error([&] {
      last_step_([work = shared_from_this(), sender](const Error* failure) {
        failure != nullptr ? work->end(*failure, -1) : work->end(std::nullopt, sender);
      });
    });
    if (!error) return;
    sender = -1;
  }
  end(std::move(error), sender);
}

void Work::end(std::optional<Error> error, int64_t sender) {
  if (message_ != nullptr && !error) log_message(sender);
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  sender_ = sender;
  record_unreported_failure();
  completed_.store(true, std::memory_order_release);
  std::vector<Callback> callbacks = std::move(callbacks_);
  lock.unlock();
  ended_.notify_all();
  if (callbacks.empty()) return;
  auto call_back = [work = shared_from_this(), callbacks = std::move(callbacks)] {
    for (const Callback& callback : callbacks) work->on_completion(callback);
  };
  notifier_ ? notifier_->add(std::move(call_back)) : call_back();
}

void Work::wait(Millis timeout) {
  if (!wait_for(timeout)) {
    fail(DDP_ERROR_TIMEOUT, "the work is still pending after ", describe(timeout));
  }
}

bool Work::wait_for(Millis timeout) {
  Deadline deadline(timeout);
  const auto source = has_ended() ? nullptr : source_.lock();
  if (source)
    timeout > Millis(0) ? source->progress(*this, timeout == kForever)
                        : source->progress_in_background();
  if (!has_ended() && !sleep_until_ended(deadline, source)) return false;
  if (!error_) return true;
  const Error& error = *error_;
  note_reported();
  throw Error(error);
}

bool Work::progress() {
  if (const auto source = has_ended() ? nullptr : source_.lock()) source->progress(*this, true);
  return wait_for(Millis(0));
}

void Work::order_streams_after() {
  if (end_on_gpus_.empty()) wait();
  for (const auto& event : end_on_gpus_) event->precede(cuda()->current_stream(event->device));
}

bool Work::sleep_until_ended(Deadline& deadline, const std::shared_ptr<ProgressSource>& source) {
  const ThreadWait blocked(message_ != nullptr ? ThreadWait::kMessage : ThreadWait::kCollective,
                           deadline.timeout());
  std::optional<CallLog::Awaited> awaited;
  if (message_ != nullptr && source) {
    Clock::time_point never;
    first_awaited_.compare_exchange_strong(never, Clock::now());
    const MessageWait wait{record_of(*message_), message_->op == Op::kSend, message_->root,
                           message_->tag, first_awaited_};
    awaited.emplace(*call_log_, wait, is_moving_);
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

void Work::progress_in_background() const {
  if (const auto source = has_ended() ? nullptr : source_.lock()) source->progress_in_background();
}

void Work::wait_until_ended() {
  progress_in_background();
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return has_ended(); });
}

bool Work::is_completed() const {
  progress_in_background();
  return has_ended();
}

int64_t Work::sender() const {
  require(has_ended() && sender_ >= 0, "only a receive that has succeeded has a source rank");
  return sender_;
}

void Work::on_completion(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!completed_) {
    // Here a lack of threads has a caller to tell, which it would not have in finish().
    if (notifier_) notifier_->start();
    callbacks_.push_back(std::move(callback));
    lock.unlock();
    return progress_in_background();
  }
  lock.unlock();
  callback(error_ ? &*error_ : nullptr);
}

void Work::deliver_outcome_to(Callback callback) {
  on_completion(std::move(callback));
  std::unique_lock lock(mutex_);
  has_delivering_callback_ = true;
  lock.unlock();
  note_reported();
}

}  // namespace ddpffi
