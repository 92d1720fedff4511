#include "monitor/monitor.h"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/process.h"
#include "base/warning.h"

namespace ddpffi {
namespace {

// Goes up when an older `ddpffi status` would misread the page.
constexpr int64_t kPageFormat = 1;
// If the thread has not run for this long, the process was suspended.
constexpr std::chrono::seconds kLongestMonitorPause{2};

struct RunningMonitor {
  std::weak_ptr<Monitor> monitor;

  void after_fork() { monitor.reset(); }
};

class StatusPage {
 public:
  void show(std::string line) {
    if (line == shown_) return;
    if (!file_) {
      file_ = Fd(memfd_create("status-of-ddpffi", MFD_CLOEXEC), "make the status page");
      fchmod(file_.get(), S_IRUSR);
    }
    // The file is not truncated. Readers stop at the first newline, before any rest of a longer
    // line.
    if (pwrite(file_.get(), line.data(), line.size(), 0) == std::ssize(line)) shown_.swap(line);
  }

  bool is_locked_by_reader() const {
    if (!file_) return false;
    if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) return errno == EWOULDBLOCK;
    flock(file_.get(), LOCK_UN);
    return false;
  }

 private:
  Fd file_;
  std::string shown_;
};

}  // namespace

Millis warn_after() {
  const Millis time = seconds_from_environment("DDPFFI_WARN_AFTER", std::chrono::minutes(1));
  return time == Millis(0) ? kForever : time;
}

double in_seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

Millis WarningSchedule::advance(Clock::duration age) {
  while (next_ <= age) next_ *= 2;
  return next_ / 2;
}

std::shared_ptr<Monitor> Monitor::current() {
  return ProcessWide<RunningMonitor>::lock()->monitor.lock();
}

std::shared_ptr<Monitor> Monitor::add(Subject& subject) {
  for (std::shared_ptr<Monitor> ended;;) {
    std::shared_ptr<Monitor> monitor;
    {
      auto running = ProcessWide<RunningMonitor>::lock();
      monitor = running->monitor.lock();
      if (!monitor || monitor == ended) running->monitor = monitor = std::make_shared<Monitor>();
    }
    const auto lock = monitor->lock();
    if (monitor->is_over_) {
      ended = monitor;
      continue;
    }
    monitor->subjects_.push_back(&subject);
    monitor->changed_.notify_all();
    if (monitor->thread_.joinable()) return monitor;
    try {
      monitor->thread_ = start_library_thread("ddpffi-monitor", [monitor] { monitor->serve(); });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job matters more than its status.
    }
    return monitor;
  }
}

void Monitor::remove(Subject& subject) {
  std::unique_lock lock(mutex_);
  if (std::erase(subjects_, &subject) == 0 || !subjects_.empty()) return;
  is_over_ = true;
  changed_.notify_all();
  // Joining could deadlock: the runtime's warning handler may be waiting for the calling thread.
  if (is_warning_) return thread_.detach();
  lock.unlock();
  finish_thread(thread_);
}

void Monitor::serve() {
  StatusPage page;
  Clock::time_point last_run = Clock::now();
  for (std::unique_lock lock(mutex_); !is_over_;) {
    const Clock::time_point now = Clock::now();
    const Millis interval = kPollInterval + Millis(subjects_.size());
    if (now - std::exchange(last_run, now) > interval + kLongestMonitorPause) resumed_ = now;
    wants_timeline_ = page.is_locked_by_reader();
    Warnings warnings;
    try {
      std::vector<Json> entries;
      entries.reserve(subjects_.size());
      for (Subject* subject : subjects_)
        entries.push_back(subject->inspect(Clock::now(), warnings));
      page.show(Json::object({{"format", kPageFormat}, {"entries", entries}}).text() + '\n');
    } catch (...) {  // NOLINT(bugprone-empty-catch): short of memory or descriptors, for now.
    }
    if (!warnings.empty()) {
      is_warning_ = true;
      lock.unlock();
      for (const std::string& line : warnings) warn(DDP_WARNING_LONG_WAIT, line);
      lock.lock();
      is_warning_ = false;
      last_run = Clock::now();
    }
    if (!is_over_) changed_.wait_for(lock, interval);
  }
}

}  // namespace ddpffi
