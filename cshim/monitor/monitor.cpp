#include "base/lookout.h"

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

struct RunningLookout {
  std::weak_ptr<Lookout> lookout;

  void after_fork() { lookout.reset(); }
};

class StatusPage {
 public:
  void show(std::string line) {
    if (line == shown_) return;
    if (!file_) {
      file_ = Fd(memfd_create("status-of-ddpffi", MFD_CLOEXEC), "make the status page");
      fchmod(file_.get(), S_IRUSR);
    }
    // What a longer line has left follows the line's end, where no reader looks.
    if (pwrite(file_.get(), line.data(), line.size(), 0) == std::ssize(line)) shown_.swap(line);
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

Millis Alarm::ring(Clock::duration age) {
  while (next_ <= age) next_ *= 2;
  return next_ / 2;
}

std::shared_ptr<Lookout> Lookout::current() {
  return ProcessWide<RunningLookout>::lock()->lookout.lock();
}

std::shared_ptr<Lookout> Lookout::add(Subject& subject) {
  for (std::shared_ptr<Lookout> ended;;) {
    std::shared_ptr<Lookout> lookout;
    {
      auto running = ProcessWide<RunningLookout>::lock();
      lookout = running->lookout.lock();
      if (!lookout || lookout == ended) running->lookout = lookout = std::make_shared<Lookout>();
    }
    if (lookout->accept(subject)) return lookout;
    ended = lookout;
  }
}

bool Lookout::accept(Subject& subject) {
  const std::lock_guard lock(mutex_);
  if (is_over_) return false;
  subjects_.push_back(&subject);
  changed_.notify_all();
  try {
    if (!thread_.joinable()) {
      thread_ =
          start_library_thread("ddpffi-lookout", [self = shared_from_this()] { self->serve(); });
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job matters more than its status.
  }
  return true;
}

void Lookout::remove(Subject& subject) {
  std::unique_lock lock(mutex_);
  if (std::erase(subjects_, &subject) == 0 || !subjects_.empty()) return;
  is_over_ = true;
  changed_.notify_all();
  // The host's handler may be waiting for this very thread.
  if (is_warning_) return thread_.detach();
  lock.unlock();
  finish_thread(thread_);
}

void Lookout::serve() {
  StatusPage page;
  for (std::unique_lock lock(mutex_); !is_over_;) {
    Warnings warnings;
    try {
      std::vector<Json> entries;
      entries.reserve(subjects_.size());
      for (Subject* subject : subjects_) entries.push_back(subject->look(Clock::now(), warnings));
      page.show(Json::object({{"format", kPageFormat}, {"entries", entries}}).text() + '\n');
    } catch (...) {  // NOLINT(bugprone-empty-catch): short of memory or descriptors, for now.
    }
    if (!warnings.empty()) {
      is_warning_ = true;
      lock.unlock();
      for (const std::string& line : warnings) warn(DDP_WARNING_LONG_WAIT, line);
      lock.lock();
      is_warning_ = false;
    }
    if (!is_over_) changed_.wait_for(lock, kPollInterval + Millis(subjects_.size()));
  }
}

}  // namespace ddpffi
