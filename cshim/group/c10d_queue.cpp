#include "group/c10d_queue.h"

#include "base/scope_exit.h"

namespace ddpffi {
namespace {

// Sends and receives are not ordered with collectives. A call on GPU tensors must follow the work
// on the caller's streams, so the caller's thread must make it.
bool bypasses_c10d_queue(const Requests& requests) {
  const Tensor* tensor = requests.empty() ? nullptr : requests[0].any_tensor();
  return tensor != nullptr && (is_point_to_point(requests[0].op) || tensor->gpu());
}

}  // namespace

std::shared_ptr<Work> make_inline_work() { return std::make_shared<Work>(nullptr, nullptr); }

void C10dQueue::require_open() const {
  if (generation_ != fork_generation()) {
    fail(DDP_ERROR_CLOSED, "the process group was inherited through fork()");
  }
  // The group cannot tell, since it stays open if it has other users.
  if (closed_) fail(DDP_ERROR_CLOSED, "the process group is closed");
}

void C10dQueue::run(Requests& requests) {
  require_open();
  if (can_run_directly() || bypasses_c10d_queue(requests)) {
    for (Request& request : requests) group_->run(request);
    return;
  }
  try {
    for (Request& request : requests) group_->note_caller(request, waiting_callers_ > 0);
    ++waiting_callers_;
    const ScopeExit done([&] { --waiting_callers_; });
    start(std::move(requests))->wait();
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) group_->fail(error);
    throw;
  }
}

std::shared_ptr<Work> C10dQueue::start(Requests requests) {
  require_open();
  if (bypasses_c10d_queue(requests)) {
    for (Request& request : requests) request.is_deferred = false;
    for (size_t index = 0; index + 1 < requests.size(); ++index) group_->run(requests[index]);
    return group_->start(std::move(requests.back()));
  }
  std::shared_ptr<Work> work;
  std::function<void()> job;
  Executor::Schedule schedule = Executor::kDelayed;
  try {
    group_->throw_if_dropped_work_failed();
    for (Request& request : requests) {
      group_->note_caller(request, waiting_callers_ > 0);
      request.queued_at = read_ticks();
      validate(request, group_->rank(), group_->size());
      schedule = std::max(schedule, group_->schedule_for(request));
      for (Tensor& tensor : request.outputs) keep_alive(tensor);
      for (Tensor& tensor : request.inputs) keep_alive(tensor);
    }
    work = std::make_shared<Work>(nullptr, nullptr, weak_from_this());
    job = [self = shared_from_this(), requests = std::move(requests), work]() mutable {
      work->finish(catch_error([&] {
        for (Request& request : requests) self->group_->run(request);
      }));
    };
  } catch (...) {
    refuse(current_error().what());
    throw;
  }
  if (jobs_.is_running_here()) {
    job();
  } else {
    post(std::move(job), schedule);
  }
  return work;
}

void C10dQueue::refuse(const std::string& reason) {
  require_open();
  if (can_run_directly()) {
    group_->refuse(reason);
  } else {
    post([self = shared_from_this(), group = group_, reason] {
      if (const auto error = catch_error([&] { group->refuse(reason); })) group->fail(*error);
    });
  }
}

void C10dQueue::catch_up_with(const Work& work) {
  while (jobs_.is_running_here() && !work.has_ended() && jobs_.run_next_nested()) {
  }
}

void C10dQueue::progress(Work& work, bool may_block) {
  if (generation_ == fork_generation()) group_->run_queued(jobs_, work, may_block);
}

void C10dQueue::progress_in_background() {
  if (generation_ == fork_generation()) jobs_.wake();
}

void C10dQueue::abort() {
  if (closed_) return;
  require_open();
  group_->abort();
}

void C10dQueue::close() {
  if (generation_ != fork_generation()) return;
  group_->wait_for_c10d_jobs();
  if (const auto lost = release_group()) throw Error(*lost);
}

std::optional<Error> C10dQueue::release_group() {
  if (closed_.exchange(true)) return std::nullopt;
  if (role_ == kOwner) return group_->remove_owner(Closing::kClean);
  group_->remove_user();
  return std::nullopt;
}

void C10dQueue::close_later() noexcept try {
  if (generation_ != fork_generation()) {
    // The queue belongs to the parent process, so leak it by making it own itself.
    inherited_ = shared_from_this();
    return;
  }
  if (!closed_) post([self = shared_from_this()] { report_at_exit(self->release_group()); });
} catch (...) {  // NOLINT(bugprone-empty-catch): the group's destructor closes it instead.
}

void C10dQueue::post(std::function<void()> job, Executor::Schedule schedule) {
  try {
    jobs_.add(std::move(job), schedule);
  } catch (...) {
    // A refusal would need memory and a thread too, so fail the group to keep the peers from
    // waiting.
    throw group_->fail(current_error());
  }
}

}  // namespace ddpffi
