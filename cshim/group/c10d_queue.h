// Orders the collectives that stock torch.distributed makes on a group.
//
// Its clients start collectives from the callbacks of futures, while their main thread starts more:
// PowerSGD does so for every bucket. Taken as they come, those would reach the ranks in different
// orders. So one thread at a time runs each asynchronous call and then its callbacks, whose own
// collectives end before the next call begins. That is also the order on a rank that adds a
// callback too late, and runs it by itself.
#pragma once

#include "base/process.h"
#include "group/group.h"

namespace ddpffi {

// What one call of c10d's comes to. They run in order, up to the first that fails.
using Requests = SmallVector<Request, 1>;

class Lane final : public std::enable_shared_from_this<Lane>, public Work::Doer {
 public:
  // Takes the place of the group's first user.
  static std::shared_ptr<Lane> open(std::shared_ptr<Group> group);
  // For a group that others go on calling directly.
  static std::shared_ptr<Lane> share(const std::shared_ptr<Group>& group);

  // Use those.
  Lane(std::shared_ptr<Group> group, bool owns_group)
      : group_(std::move(group)), owns_group_(owns_group) {}

  Group& group() const { return *group_; }

  // These three take their turn as the group's do.
  void run(Requests& requests);
  std::shared_ptr<Work> start(Requests requests);
  void refuse(const std::string& reason);

  // For a callback that waits for a later call: runs the calls up to that one.
  void catch_up_with(const Work& work);
  bool is_current_thread() const { return jobs_.is_running_here(); }
  void lend_a_hand(Work& work, bool may_block) override;
  void hurry() override;

  void abort();
  // Lets pending calls end, and lets the group go. Throws if work was lost.
  void close();
  // For a caller that may hold a lock which pending calls need, such as Python's.
  void close_later() noexcept;

 private:
  void require_open() const;
  // Whether a call made now has nothing to queue behind.
  bool is_free() const { return jobs_.idle() || is_current_thread(); }
  void post(std::function<void()> job, Backlog::Pace pace = Backlog::kOnOwnThread);
  // Runs all but the last at once, and returns the last one's work.
  std::shared_ptr<Work> start_directly(Requests requests);
  // Returns lost work that is this lane's to report.
  std::optional<Error> let_group_go();

  const std::shared_ptr<Group> group_;
  const bool owns_group_;
  const uint64_t generation_ = fork_generation();
  std::shared_ptr<Lane> inherited_;

  // Blocking calls that wait behind jobs.
  std::atomic<int> waiting_callers_{0};
  std::atomic<bool> closed_{false};
  Backlog& jobs_ = group_->c10d_jobs();
};

// Work whose callbacks run on the thread that finishes it.
std::shared_ptr<Work> make_inline_work();

}  // namespace ddpffi
