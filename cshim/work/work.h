// The outcome of an asynchronous call.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/executor.h"
#include "monitor/ticks.h"
#include "tensor/cuda.h"
#include "work/unreported.h"

namespace ddpffi {

class CallLog;
struct Request;

class Work : public std::enable_shared_from_this<Work> {
 public:
  // The error is null on success.
  using Callback = std::function<void(const Error*)>;
  // Starts something on another thread, which calls `end` once. If this throws, nothing calls it.
  using LastStep = std::function<void(const Callback& end)>;

  // Carries the work out. It can use a thread that waits for the work, and so save waking its own.
  class ProgressSource {
   public:
    // Advances `work` on the calling thread. Unless `may_block`, it returns soon. Otherwise it may
    // wait for peers, and ignores interrupts for a second at most.
    virtual void progress(Work& work, bool may_block) = 0;
    // Makes the work advance although no thread waits for it.
    virtual void progress_in_background() = 0;

   protected:
    ~ProgressSource() = default;
  };

  // Callbacks run on `notifier`, or if that is null on the thread that finishes the work.
  // `borrowed` is held until the work is destroyed, because releasing a Python tensor takes
  // Python's lock, which the threads that finish work must not wait for. `last_step` starts if the
  // work has succeeded, and the work then ends with it.
  Work(std::shared_ptr<Executor> notifier, std::shared_ptr<void> borrowed,
       std::weak_ptr<ProgressSource> source = {}, LastStep last_step = nullptr)
      : notifier_(std::move(notifier)),
        source_(std::move(source)),
        borrowed_(std::move(borrowed)),
        last_step_(std::move(last_step)) {}

  // Call it before a send or receive starts. `request` must be what `borrowed` holds, and
  // `call_log` must last as long as the progress source.
  void set_message(const Request& request, CallLog& call_log);
  // Null unless this is a send or receive.
  const Request* message() const { return message_; }
  // Records that the message has been matched, and only its data has yet to move.
  void note_moving();

  // For a collective that is already queued on its streams. Call it before sharing the work.
  void set_end_on_gpus(Events end) { end_on_gpus_ = std::move(end); }

  // Call it before giving the work to the program. A failure then goes to `unreported`, unless a
  // wait or a callback passes it on.
  void report_to(std::shared_ptr<UnreportedFailures> unreported);
  // Records that the program has freed its handle, and so can no longer wait.
  void drop();
  // Starts a message's timeout, unless it has started already.
  void start_timeout();
  std::optional<RunningTime> timeout_start() const;

  // Call it exactly once.
  void finish(std::optional<Error> error, int64_t sender = -1);

  // Throws the work's error. If it times out or is interrupted, the work stays pending.
  void wait(Millis timeout = kForever);
  // The same, but returns false if it times out.
  bool wait_for(Millis timeout);
  // Advances the work on this thread as far as wait() would before it sleeps. The result is that of
  // wait_for with no time.
  bool progress();
  // Makes this thread's GPU streams wait for work that is queued on GPUs, whose outcome is then
  // still unknown. For any other work it is wait().
  void order_streams_after();
  // Ignores the interrupt check and the work's error. For work that is certain to end soon.
  void wait_until_ended();
  bool has_ended() const { return completed_.load(std::memory_order_acquire); }
  // The same, but it also makes the work advance, for a caller that polls and never waits.
  bool is_completed() const;
  // Only for a receive that has succeeded.
  int64_t sender() const;
  // If the work has ended, the callback runs at once on this thread. It must not throw.
  void on_completion(Callback callback);
  // The same, for a callback that passes the error on to the program.
  void deliver_outcome_to(Callback callback);

 private:
  void end(std::optional<Error> error, int64_t sender);
  void progress_in_background() const;
  void log_message(int64_t sender) noexcept;
  // The caller holds the lock.
  void record_unreported_failure();
  void note_reported();
  bool sleep_until_ended(Deadline& deadline, const std::shared_ptr<ProgressSource>& source);

  mutable std::mutex mutex_;
  std::condition_variable ended_;
  std::atomic<bool> completed_{false};
  std::optional<Error> error_;
  int64_t sender_ = -1;
  std::vector<Callback> callbacks_;
  std::shared_ptr<Executor> notifier_;
  std::weak_ptr<ProgressSource> source_;
  std::shared_ptr<void> borrowed_;
  LastStep last_step_;
  Events end_on_gpus_;
  const Request* message_ = nullptr;
  CallLog* call_log_ = nullptr;
  Ticks posted_at_ = 0;
  std::atomic<Ticks> matched_at_{0};
  std::atomic<bool> is_moving_{false};
  std::atomic<Clock::time_point> first_awaited_{};
  std::atomic<RunningTime> timeout_start_{};
  std::shared_ptr<UnreportedFailures> unreported_;
  bool is_dropped_ = false;
  bool has_delivering_callback_ = false;
};

}  // namespace ddpffi
