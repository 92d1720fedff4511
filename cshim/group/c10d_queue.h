// Orders the collectives that stock torch.distributed makes on a group.
// Its clients start collectives from the callbacks of futures, while their main thread starts more:
// PowerSGD does so for every bucket. In the order of their calls, those would differ between ranks.
// So one thread at a time runs each asynchronous call and then its callbacks, whose own collectives
// end before the next call begins. A rank that adds a callback after its call has ended runs it at
// once, which gives the same order.
#pragma once

#include "base/process.h"
#include "group/group.h"

namespace ddpffi {

// The requests of one c10d call. They run in order, up to the first that fails.
using Requests = SmallVector<Request, 1>;

class C10dQueue final : public std::enable_shared_from_this<C10dQueue>,
                        public Work::ProgressSource {
 public:
  // The queue owns the group, or is one more user of a group that is also called directly.
  enum Role : uint8_t { kOwner, kUser };

  C10dQueue(std::shared_ptr<Group> group, Role role) : group_(std::move(group)), role_(role) {
    if (role == kUser) group_->add_user();
  }

  Group& group() const { return *group_; }

  // As Group's methods of these names, but in this queue's order.
  void run(Requests& requests);
  std::shared_ptr<Work> start(Requests requests);
  void refuse(const std::string& reason);

  // For a callback that waits for a later call: runs the calls up to that one.
  void catch_up_with(const Work& work);
  void progress(Work& work, bool may_block) override;
  void progress_in_background() override;

  void abort();
  // Waits for pending calls, and releases the group. Throws if work was lost.
  void close();
  // Closes without waiting, for a caller that may hold a lock which pending calls need,
  // such as Python's lock.
  void close_later() noexcept;

 private:
  void require_open() const;
  // Whether a call made now has nothing to queue behind.
  bool can_run_directly() const { return jobs_.idle() || jobs_.is_running_here(); }
  void post(std::function<void()> job, Executor::Schedule schedule = Executor::kOwnThread);
  // Returns the failure of lost work, if this queue owns the group and so must report it.
  std::optional<Error> release_group();

  const std::shared_ptr<Group> group_;
  const Role role_;
  const uint64_t generation_ = fork_generation();
  std::shared_ptr<C10dQueue> inherited_;

  // The number of blocking calls that wait behind queued jobs.
  std::atomic<int> waiting_callers_{0};
  std::atomic<bool> closed_{false};
  Executor& jobs_ = group_->c10d_jobs();
};

// Work whose callbacks run on the thread that finishes it.
std::shared_ptr<Work> make_inline_work();

}  // namespace ddpffi
