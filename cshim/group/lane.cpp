#include "group/lane.h"

#include <cstdlib>

namespace ddpffi {
namespace {

constexpr Millis kGrace{1000};

struct OpenLanes {
  std::vector<std::weak_ptr<Lane>> all;

  void after_fork() { all.clear(); }
};

}  // namespace

std::shared_ptr<Work> make_inline_work() { return std::make_shared<Work>(nullptr, nullptr); }

std::shared_ptr<Lane> Lane::open(std::shared_ptr<Group> group) {
  // Our thread must not be inside torch while its static objects are destroyed.
  [[maybe_unused]] static const int registered = std::atexit(drain_all);
  auto lane = std::make_shared<Lane>(std::move(group));
  auto lanes = ProcessWide<OpenLanes>::lock();
  std::erase_if(lanes->all, [](const auto& weak) { return weak.expired(); });
  lanes->all.push_back(lane);
  return lane;
}

std::shared_ptr<Lane> Lane::share(const std::shared_ptr<Group>& group) {
  auto lane = open(group);
  group->queue_behind({lane, &lane->jobs_});
  group->add_user();
  return lane;
}

void Lane::drain_all() {
  const std::vector<std::weak_ptr<Lane>> lanes = ProcessWide<OpenLanes>::lock()->all;
  for (const auto& weak : lanes) {
    const auto lane = weak.lock();
    if (!lane || lane->settle()) continue;
    const int64_t rank = lane->group_->rank();
    lane->group_->fail(
        Error(DDP_ERROR_ABORTED, concat("rank ", rank, " exited with a call pending"), {rank}));
    lane->settle();
  }
}

bool Lane::settle() {
  if (!jobs_.wait_until_idle(kGrace)) return false;
  for (Deadline grace(kGrace); !group_->transfers_have_settled();) {
    if (grace.expired()) return false;
    std::this_thread::sleep_for(Millis(1));
  }
  return true;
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
  if (is_free()) {
    for (Request& request : requests) group_->run(request);
    return;
  }
  try {
    start(std::move(requests))->wait();
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) group_->fail(error);
    throw;
  }
}

std::shared_ptr<Work> Lane::start(Requests requests) {
  require_open();
  if (requests.size() == 1 && is_point_to_point(requests[0].op)) {
    return group_->start(std::move(requests[0]));
  }
  std::shared_ptr<Work> work;
  std::function<void()> job;
  Backlog::Pace pace = Backlog::kSoon;
  try {
    for (Request& request : requests) {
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
  group_->wait_for(jobs_);
  let_group_go();
}

void Lane::let_group_go() {
  if (!closed_.exchange(true)) group_->remove_user();
}

void Lane::close_later() noexcept try {
  if (generation_ != fork_generation()) {
    // The parent's, so never to be destroyed.
    inherited_ = shared_from_this();
    return;
  }
  if (!closed_) post([self = shared_from_this()] { self->let_group_go(); });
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
