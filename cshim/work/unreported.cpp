#include "work/unreported.h"

#include "base/process.h"
#include "base/warning.h"

namespace ddpffi {
namespace {

// The fork_generation() in which work was lost, so that a forked child's exit is not affected.
std::atomic<uint64_t> generation_with_lost_work{UINT64_MAX};

bool ends_group(const Error& error) {
  return error.code() >= DDP_ERROR_TIMEOUT || error.code() == DDP_ERROR_CLOSED;
}

}  // namespace

void UnreportedFailures::add(const Work* work, const Error& error) {
  const std::lock_guard lock(mutex_);
  if (group_failure_is_reported_ && ends_group(error)) return;
  failures_.push_back({work, error});
  if (work == nullptr) has_dropped_ = true;
}

void UnreportedFailures::add_unconditionally(const Error& error) {
  const std::lock_guard lock(mutex_);
  failures_.push_back({nullptr, error});
  has_dropped_ = true;
}

void UnreportedFailures::note_dropped(const Work* work) {
  const std::lock_guard lock(mutex_);
  for (Failure& failure : failures_) {
    if (failure.work != work) continue;
    failure.work = nullptr;
    has_dropped_ = true;
  }
}

void UnreportedFailures::note_reported(const Error& error, const Work* work) {
  const std::lock_guard lock(mutex_);
  if (ends_group(error)) group_failure_is_reported_ = true;
  std::erase_if(failures_, [&](const Failure& failure) {
    return (work != nullptr && failure.work == work) ||
           (group_failure_is_reported_ && ends_group(failure.error));
  });
}

std::optional<Error> UnreportedFailures::take(bool only_dropped) {
  const std::lock_guard lock(mutex_);
  has_dropped_ = false;
  std::optional<ErrorFields> first;
  const size_t count = std::erase_if(failures_, [&](const Failure& failure) {
    if (only_dropped && failure.work != nullptr) return false;
    if (!first) first = failure.error.fields();
    return true;
  });
  if (!first) return std::nullopt;
  first->text = Text("an earlier ", first->operation.empty() ? "call" : first->operation,
                     count > 1 ? concat(" and ", count - 1, " more calls") : "",
                     " failed, and nobody waited for the outcome: ", first->text);
  return Error(*std::move(first));
}

void report_at_exit(const std::optional<Error>& lost) {
  if (!lost) return;
  generation_with_lost_work = fork_generation();
  warn(DDP_WARNING_LOST_WORK, lost->what());
}

bool has_lost_work() { return generation_with_lost_work == fork_generation(); }

}  // namespace ddpffi
