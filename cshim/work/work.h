// The outcome of an asynchronous call.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/serial_queue.h"
#include "base/waiting.h"
#include "group/unreported.h"
#include "tensor/cuda.h"

namespace ddpffi {

class Logbook;
struct Request;

class Work : public std::enable_shared_from_this<Work> {
 public:
  // The error is null on success.
  using Callback = std::function<void(const Error*)>;

  // What carries the work out. A thread that waits for the work can spare it a thread of its own.
  class Doer {
   public:
    // Returns soon, unless it `may_block`, and then without an interrupt for a second at most.
    virtual void lend_a_hand(Work& work, bool may_block) = 0;
    // Nobody is coming to wait.
    virtual void hurry() = 0;

   protected:
    ~Doer() = default;
  };

  // Callbacks run on `notifier`, or with none on the thread that finishes the work.
  // `borrowed` is held for as long as this is: letting a Python tensor
  // go takes Python's lock, which the threads that finish work must not wait for.
  // `last_step` runs when the work has gone well, before it counts as ended.
  Work(std::shared_ptr<SerialQueue> notifier, std::shared_ptr<void> borrowed,
       std::weak_ptr<Doer> doer = {}, std::function<void()> last_step = nullptr)
      : notifier_(std::move(notifier)),
        doer_(std::move(doer)),
        borrowed_(std::move(borrowed)),
        last_step_(std::move(last_step)) {}

  // For a send or receive, before it starts. The request is the borrowed one, and the logbook lasts
  // as long as the doer.
  void set_message(const Request& request, Logbook& logbook);
  // Its counterpart has been called, and only the data is still to come.
  void note_moving() { is_moving_ = true; }

  // For a collective that is on its streams already, before anyone has the work.
  void set_end_on_gpus(Events end) { end_on_gpus_ = std::move(end); }

  // For work that the program is given, before it is. A failure goes to `unreported` unless a wait
  // or a callback passes it on.
  void report_to(std::shared_ptr<UnreportedFailures> unreported);
  // The program has let go of its handle.
  void drop();
  // For a message whose timeout counts from here. Only the first call counts.
  void start_timeout();
  // Nothing before that.
  std::optional<Clock::time_point> timeout_start() const;

  // Once.
  void finish(std::optional<Error> error, int64_t sender = -1);

  // Throws the work's error. If it times out or is interrupted, the work stays pending.
  void wait(Millis timeout = kForever);
  // The same, but returns false if it times out.
  bool wait_for(Millis timeout);
  // Waits, unless it is enough that this thread's streams do. Then the outcome is still open.
  void order_streams_after();
  // Ignores the interrupt check and the work's error. For work that is certain to end soon.
  void wait_until_ended();
  bool has_ended() const { return completed_.load(std::memory_order_acquire); }
  // The same for a caller that may never wait.
  bool is_completed() const;
  // Of a receive that has ended well.
  int64_t sender() const;
  // On this thread if the work has ended. The callback must not throw.
  void on_completion(Callback callback);
  // The same, for a callback that passes the error on to the program.
  void deliver_outcome_to(Callback callback);

 private:
  void hurry() const;
  // With the lock held.
  void record_unreported_failure();
  void note_reported();
  bool sleep_until_ended(Deadline& deadline, const std::shared_ptr<Doer>& doer);

  mutable std::mutex mutex_;
  std::condition_variable ended_;
  std::atomic<bool> completed_{false};
  std::optional<Error> error_;
  int64_t sender_ = -1;
  std::vector<Callback> callbacks_;
  std::shared_ptr<SerialQueue> notifier_;
  std::weak_ptr<Doer> doer_;
  std::shared_ptr<void> borrowed_;
  std::function<void()> last_step_;
  Events end_on_gpus_;
  const Request* message_ = nullptr;
  Logbook* logbook_ = nullptr;
  std::atomic<bool> is_moving_{false};
  std::atomic<Clock::time_point> first_awaited_{};
  std::atomic<Clock::time_point> timeout_start_{};
  std::shared_ptr<UnreportedFailures> unreported_;
  bool is_dropped_ = false;
  bool has_delivering_callback_ = false;
};

}  // namespace ddpffi
