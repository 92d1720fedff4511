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

std::shared_ptr<Work> make_inline_work() {
  // A queue that has stopped runs its jobs in place.
  const auto in_place = std::make_shared<SerialQueue>("");
  in_place->stop();
  return std::make_shared<Work>(in_place, nullptr);
}

std::shared_ptr<Lane> Lane::open(std::shared_ptr<Group> group) {
  // Our thread must not be inside torch while its static objects are destroyed.
  [[maybe_unused]] static const int registered = std::atexit(drain_all);
  auto lane = std::make_shared<Lane>(std::move(group));
  auto lanes = ProcessWide<OpenLanes>::lock();
  std::erase_if(lanes->all, [](const auto& weak) { return weak.expired(); });
  lanes->all.push_back(lane);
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
  if (!wait_until_idle(kGrace)) return false;
  for (Deadline grace(kGrace); !group_->transfers_have_settled();) {
    if (grace.expired()) return false;
    std::this_thread::sleep_for(Millis(1));
  }
  return true;
}

void Lane::require_same_process() const {
  if (generation_ != fork_generation()) {
    fail(DDP_ERROR_CLOSED, "the process group was inherited through fork()");
  }
}

void Lane::run(Requests& requests) {
  require_same_process();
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
  require_same_process();
  if (requests.size() == 1 && is_point_to_point(requests[0].op)) {
    return group_->start(std::move(requests[0]));
  }
  std::shared_ptr<Work> work;
  std::function<void()> job;
  try {
    for (Request& request : requests) {
      validate(request, group_->rank(), group_->size());
      for (Tensor& tensor : request.outputs) keep_alive(tensor);
      for (Tensor& tensor : request.inputs) keep_alive(tensor);
    }
    work = make_inline_work();
    job = [group = group_, requests = std::move(requests), work]() mutable {
      std::optional<Error> error;
      try {
        for (Request& request : requests) group->run(request);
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
    post(std::move(job));
  }
  return work;
}

void Lane::refuse(const std::string& reason) {
  require_same_process();
  if (is_free()) {
    group_->refuse(reason);
  } else {
    post([group = group_, reason] {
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
  while (!work.is_completed() && run_next_job()) {
  }
}

void Lane::abort() {
  require_same_process();
  group_->abort();
}

void Lane::close() {
  if (generation_ != fork_generation()) return;
  try {
    while (!wait_until_idle(kPollInterval)) poll_interrupt();
  } catch (...) {
    group_->fail(current_error());
    throw;
  }
  group_->close();
  closed_ = true;
}

void Lane::close_later() noexcept try {
  if (generation_ != fork_generation()) {
    // The parent's, so never to be destroyed.
    inherited_ = shared_from_this();
    return;
  }
  if (!closed_) post([group = group_] { group->close(); });
} catch (...) {  // NOLINT(bugprone-empty-catch): the group's destructor closes it instead.
}

void Lane::post(std::function<void()> job) {
  try {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    ++pending_;
  } catch (...) {
    // With no memory for the call there is none for its refusal, and the peers must not wait.
    throw group_->fail(current_error());
  }
  try {
    thread_.post([self = shared_from_this()] { self->run_next_job(); });
  } catch (...) {
    // There is no thread. On a failed group, the job ends at once.
    group_->fail(current_error());
    run_next_job();
  }
}

bool Lane::run_next_job() {
  std::unique_lock lock(mutex_);
  if (jobs_.empty()) return false;
  std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  job();
  // Letting its tensors go is part of the job: that may take Python's lock.
  job = nullptr;
  lock.lock();
  if (--pending_ == 0) idle_.notify_all();
  return true;
}

bool Lane::wait_until_idle(Millis timeout) {
  std::unique_lock lock(mutex_);
  return idle_.wait_for(lock, timeout, [&] { return is_free(); });
}

}  // namespace ddpffi
