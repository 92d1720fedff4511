// The one thread of a process that warns of long waits and writes the status page.
//
// The page is a line of JSON in an anonymous file, which `ddpffi status` opens through /proc. So
// the page can be read even if this process is stuck, but only with its user's permissions. A
// process with no thread or descriptor to spare has no page. While a reader holds a lock on the
// file, the page also has the timeline of recent calls, which is too long to write all the time.
#pragma once

#include <condition_variable>
#include <thread>

#include "base/waiting.h"
#include "monitor/json.h"

namespace ddpffi {

// DDPFFI_WARN_AFTER, or kForever if that turns warnings off.
Millis warn_after();
double in_seconds(Clock::duration duration);

// The ages at which a wait is warned of: `first`, and then twice the age before.
class WarningSchedule {
 public:
  explicit WarningSchedule(Millis first) : next_(first) {}

  Millis next() const { return next_; }
  // `age` must be at least next(). Moves next() beyond it, and returns the last age that was due.
  Millis advance(Clock::duration age);

 private:
  Millis next_;
};

class Monitor {
 public:
  using Warnings = std::vector<std::string>;

  class Subject {
   public:
    // Runs several times a second, with the lock held. Returns its entry on the page.
    virtual Json inspect(Clock::time_point now, Warnings& warnings) = 0;

    virtual ~Subject() = default;
  };

  // The running monitor, or null.
  static std::shared_ptr<Monitor> current();
  // The subject must live until it is removed. Removing the last ends the thread and the page.
  static std::shared_ptr<Monitor> add(Subject& subject);
  void remove(Subject& subject);

  // Guards all that subjects share with the thread and with each other.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  // The oldest comes first. Needs the lock.
  const std::vector<Subject*>& subjects() const { return subjects_; }
  // When the process last went on after it was suspended, or else the clock's epoch. The time
  // before that is nobody's delay. Needs the lock.
  Clock::time_point resumed() const { return resumed_; }
  // Whether a reader wants the timeline. Needs the lock.
  bool wants_timeline() const { return wants_timeline_; }

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Subject*> subjects_;
  bool is_over_ = false;
  bool is_warning_ = false;
  bool wants_timeline_ = false;
  Clock::time_point resumed_;
  std::thread thread_;
};

}  // namespace ddpffi
