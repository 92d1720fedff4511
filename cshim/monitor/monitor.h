// The process's one thread that keeps an eye on its waits, and its status page.
//
// The page is a line of JSON in an anonymous file, which `ddpffi status` opens through /proc. So
// reading it asks nothing of this process, and takes the permission of its user. A process with no
// thread or descriptor to spare goes without.
#pragma once

#include <condition_variable>
#include <thread>

#include "base/json.h"
#include "base/waiting.h"

namespace ddpffi {

// DDPFFI_WARN_AFTER, or kForever if that turns warnings off.
Millis warn_after();
double in_seconds(Clock::duration duration);

// Says when a wait has earned its next warning.
class Alarm {
 public:
  explicit Alarm(Millis first) : next_(first) {}

  Millis next() const { return next_; }
  // For a wait that has lasted next() or longer: the last of the doubling marks that it has passed.
  Millis ring(Clock::duration age);

 private:
  Millis next_;
};

class Lookout : public std::enable_shared_from_this<Lookout> {
 public:
  using Warnings = std::vector<std::string>;

  class Subject {
   public:
    // Several times a second, with the lock held. Returns its entry on the page.
    virtual Json look(Clock::time_point now, Warnings& warnings) = 0;

    virtual ~Subject() = default;
  };

  // The one that runs, or null.
  static std::shared_ptr<Lookout> current();
  // The subject must stay until it has been removed. The thread and the page go with the last.
  static std::shared_ptr<Lookout> add(Subject& subject);
  void remove(Subject& subject);

  // For all that subjects share with the thread and with each other.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  // The oldest first. With the lock held.
  const std::vector<Subject*>& subjects() const { return subjects_; }

 private:
  bool accept(Subject& subject);
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Subject*> subjects_;
  bool is_over_ = false;
  bool is_warning_ = false;
  std::thread thread_;
};

}  // namespace ddpffi
