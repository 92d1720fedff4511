// The failures of a group's asynchronous work that have not reached the program.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.h"

namespace ddpffi {

class Work;

class UnreportedFailures {
 public:
  // `work` is null if nobody can wait for it any more.
  void add(const Work* work, const Error& error);
  // For an error that a blocking call threw, but that did not reach the program after all.
  void add_unconditionally(const Error& error);
  // Records that nobody can wait for `work` any more.
  void note_dropped(const Work* work);
  // Records that the program has been given `error`, which is that of `work` if that is not null.
  // If it is the group's own failure, all the work that this failure ended counts as reported too.
  void note_reported(const Error& error, const Work* work = nullptr);

  bool has_dropped() const { return has_dropped_.load(std::memory_order_relaxed); }
  // These remove the failures of dropped work, or all failures, and sum them up in one error.
  std::optional<Error> take_dropped() { return take(true); }
  std::optional<Error> take_all() { return take(false); }

 private:
  struct Failure {
    const Work* work;
    Error error;
  };

  std::optional<Error> take(bool only_dropped);

  std::mutex mutex_;
  std::vector<Failure> failures_;
  std::atomic<bool> has_dropped_{false};
  bool group_failure_is_reported_ = false;
};

// For a failure that no call can return any more. Warns of it now, and makes the process's exit
// turn a status of 0 into 1.
void report_at_exit(const std::optional<Error>& lost);
// Whether this process has given report_at_exit an error.
bool has_lost_work();

}  // namespace ddpffi
