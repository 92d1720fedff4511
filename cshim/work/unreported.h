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
  // Nobody can wait for it any more.
  void note_dropped(const Work* work);
  // The program has been given this error, which is that of `work` if there is one. Anything but a
  // mismatch is the group's own failure, and so also explains the other work that it ended.
  void note_reported(const Error& error, const Work* work = nullptr);

  // Cheap.
  bool has_dropped() const { return has_dropped_.load(std::memory_order_relaxed); }
  // Each removes those failures, and returns one error that stands for them.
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

}  // namespace ddpffi
