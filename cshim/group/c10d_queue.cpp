#include "group/lane.h"

#include "base/scope_exit.h"
#include "group/open_groups.h"

namespace ddpffi {
namespace {

// A message has no place among the collectives. A GPU's call comes after the caller's streams, so
// the caller's thread must make it.
bool bypasses_lane(const Requests& requests) {
  const Tensor* tensor = requests.empty() ? nullptr : requests[0].any_tensor();
  return tensor != nullptr && (is_point_to_point(requests[0].op) || tensor->gpu());
}

}  // namespace

std::shared_ptr<Work> make_inline_work() { return std::make_shared<Work>(nullptr, nullptr); }

std::shared_ptr<Lane> Lane::open(std::shared_ptr<Group> group) {
  return std::make_shared<Lane>(std::move(group), true);
}

std::shared_ptr<Lane> Lane::share(const std::shared_ptr<Group>& group) {
  auto lane = std::make_shared<Lane>(group, false);
  group->add_user();
  return lane;
}

void Lane::require_open() const {
  if (generation_ != fork_generation()) {
    fail(DDP_ERROR_CLOSED, "the process group was inherited through fork()");
  }
  // The group itself may live on.
  if (closed_) fail(DDP_ERROR_CLOSED, "the process group is closed");
}

void Lane::run(Requests& requests) {
  require_open();
  if (is_free() || bypasses_lane(requests)) {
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

std::shared_ptr<Work> Lane::start(Requests requests) {
  require_open();
  if (bypasses_lane(requests)) return start_directly(std::move(requests));
  std::shared_ptr<Work> work;
  std::function<void()> job;
  Backlog::Pace pace = Backlog::kSoon;
  try {
    group_->throw_if_dropped_work_failed();
    for (Request& request : requests) {
      group_->note_caller(request, waiting_callers_ > 0);
      validate(request, group_->rank(), group_->size());
      pace = std::max(pace, group_->pace_of(request));
      for (Tensor& tensor : request.outputs) keep_alive(tensor);
      for (Tensor& tensor : request.inputs) keep_alive(tensor);
    }
    work = std::make_shared<Work>(nullptr, nullptr, weak_from_this());
    job = [self = shared_from_this(), requests = std::move(requests), work]() mutable {
      std::optional<Error> error;
      try {
        for (Request& request : requests) self->group_->run(request);
      } catch (...) {
        error = current_error();
      }
      work->finish(error);
    };
  } catch (...) {
    refuse(current_error().what());
    throw;
  }
  if (is_current_thread()) {
    job();
  } else {
    post(std::move(job), pace);
  }
  return work;
}

std::shared_ptr<Work> Lane::start_directly(Requests requests) {
  for (Request& request : requests) request.is_deferred = false;
  for (size_t index = 0; index + 1 < requests.size(); ++index) group_->run(requests[index]);
  return group_->start(std::move(requests.back()));
}

void Lane::refuse(const std::string& reason) {
  require_open();
  if (is_free()) {
    group_->refuse(reason);
  } else {
    post([self = shared_from_this(), group = group_, reason] {
      try {
        group->refuse(reason);
      } catch (...) {
        group->fail(current_error());
      }
    });
  }
}

void Lane::catch_up_with(const Work& work) {
  if (!is_current_thread()) return;
  while (!work.has_ended() && jobs_.run_next_inside()) {
  }
}

void Lane::lend_a_hand(Work& work, bool may_block) {
  if (generation_ == fork_generation()) group_->run_backlog(jobs_, work, may_block);
}

void Lane::hurry() {
  if (generation_ == fork_generation()) jobs_.hurry();
}

void Lane::abort() {
  if (closed_) return;
  require_open();
  group_->abort();
}

void Lane::close() {
  if (generation_ != fork_generation()) return;
  group_->wait_for_c10d_jobs();
  if (const auto lost = let_group_go()) throw Error(*lost);
}

std::optional<Error> Lane::let_group_go() {
  if (closed_.exchange(true)) return std::nullopt;
  if (owns_group_) return group_->disown(Closing::kClean);
  group_->remove_user();
  return std::nullopt;
}

void Lane::close_later() noexcept try {
  if (generation_ != fork_generation()) {
    // The parent's, so never to be destroyed.
    inherited_ = shared_from_this();
    return;
  }
  if (!closed_) post([self = shared_from_this()] { report_at_exit(self->let_group_go()); });
} catch (...) {  // NOLINT(bugprone-empty-catch): the group's destructor closes it instead.
}

void Lane::post(std::function<void()> job, Backlog::Pace pace) {
  try {
    jobs_.add(std::move(job), pace);
  } catch (...) {
    // With no memory or thread for the call there is none for its refusal. The peers must not wait.
    throw group_->fail(current_error());
  }
}

}  // namespace ddpffi
