// The backend that stock torch.distributed knows as "ddpffi".
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "group/create.h"
#include "plugins/torch/backend/c10d_store.h"
#include "plugins/torch/backend/flight_recorder.h"
#include "plugins/torch/backend/group_backend.h"
#include "plugins/torch/functions.h"

namespace ddpffi {
namespace {

// For a group's timeout, c10d's 0 and -1 both mean none.
Millis group_timeout(Millis timeout, Millis fallback) {
  return timeout > Millis(0) ? std::min(timeout, kForever) : fallback;
}

// The backend of a torch.distributed process group. It counts as a user of our group.
class AttachedBackend final : public GroupBackend {
 public:
  // No `global_ranks` means that the group is the whole job.
  AttachedBackend(const std::shared_ptr<Group>& group, C10dQueue::Role role,
                  const Ranks& global_ranks)
      : GroupBackend(*group),
        queue_(std::make_shared<C10dQueue>(group, role)),
        global_ranks_(global_ranks.empty() ? group->global_ranks() : global_ranks),
        timeout_(group->options().timeout) {}
  ~AttachedBackend() override { queue_->close_later(); }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
  }
  void setTimeout(Millis timeout) override { timeout_ = group_timeout(timeout, kForever); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto self = std::ranges::find(ranks, rank_);
    if (self == ranks.end()) return nullptr;
    Ranks global_ranks;
    for (const int rank : ranks) global_ranks.push_back(global_ranks_.at(rank));
    return form_like_this(store, *options, self - ranks.begin(), std::ssize(ranks), global_ranks);
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return form_like_this(store, *options, rank, size, {});
  }

  // The calls between these two start as they are made.
  void startCoalescing() override {
    const std::lock_guard lock(mutex_);
    is_coalescing_ = true;
  }
  WorkPointer endCoalescing() override {
    std::unique_lock lock(mutex_);
    is_coalescing_ = false;
    auto parts = std::exchange(coalesced_, {});
    lock.unlock();
    return TorchWork::combine(rank_, std::move(parts), queue_);
  }
  void enableCollectivesTiming() override {}

  void abort() override { queue_->abort(); }
  void shutdown() override {
    try {
      queue_->close();
    } catch (const Error& error) {
      raise_in_runtime(error);
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> form_like_this(const c10::intrusive_ptr<c10d::Store>& store,
                                                   const Options& options, int64_t rank,
                                                   int64_t size, const Ranks& global_ranks) {
    GroupOptions inherited = queue_->group().options();
    if (inherited.backend == "nccl") inherited.backend = "auto";
    inherited.cuda_device.reset();
    inherited.timeout = group_timeout(options.timeout, timeout_);
    try {
      const auto formed = form_group(from_c10d_store(store), rank, size, inherited, global_ranks);
      return c10::make_intrusive<AttachedBackend>(formed, C10dQueue::kOwner, global_ranks);
    } catch (const Error& error) {
      raise_in_runtime(error);
    }
  }

  c10::intrusive_ptr<TorchWork> perform(Job& job) override {
    for (Request& request : job.requests) {
      request.is_from_c10d = true;
      request.is_deferred = !job.blocking;
      if (request.timeout == Millis(0)) request.timeout = timeout_;
    }
    const uint64_t number = is_point_to_point(job.op) ? collectives_.load() : ++collectives_;
    c10::intrusive_ptr<TorchWork> work;
    if (job.blocking) {
      queue_->run(job.requests);
      work = c10::make_intrusive<TorchWork>(rank_, job.op, nullptr, std::move(job.results));
    } else {
      auto started = queue_->start(std::move(job.requests));
      started->report_to(queue_->group().unreported());
      work = c10::make_intrusive<TorchWork>(rank_, job.op, std::move(started),
                                            std::move(job.results), queue_);
    }
    work->set_number(number);
    if (is_coalescing_) {
      const std::lock_guard lock(mutex_);
      coalesced_.push_back(work);
    }
    return work;
  }

  bool uses_flight_recorder() const override { return uses_flight_recorder_; }
  std::function<void()> record_entry(const char* title, const Job& job) override {
    const std::lock_guard lock(mutex_);
    // Torch names a group after it has made it.
    if (!flight_recorder_)
      flight_recorder_ = std::make_unique<FlightRecorderLog>(*this, global_ranks_);
    const Millis timeout = job.requests[0].timeout;
    return flight_recorder_->add(title, op_type(job.op), job.inputs, job.results,
                                 timeout == Millis(0) ? timeout_.load() : timeout);
  }

  void refuse(const std::string& reason) override { queue_->refuse(reason); }
  [[noreturn]] void raise(const Error& error) override { raise_in_runtime(error); }

  const std::shared_ptr<C10dQueue> queue_;
  const Ranks global_ranks_;
  const bool uses_flight_recorder_ = FlightRecorderLog::is_wanted();
  std::atomic<Millis> timeout_;
  std::atomic<uint64_t> collectives_{0};
  std::atomic<bool> is_coalescing_{false};

  std::mutex mutex_;
  std::vector<c10::intrusive_ptr<TorchWork>> coalesced_;
  std::unique_ptr<FlightRecorderLog> flight_recorder_;
};

c10::intrusive_ptr<c10d::ProcessGroup> registered_group(const std::string& name) {
  try {
    return c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "no process group is registered as ", quote(name));
  }
}

c10::intrusive_ptr<c10d::ProcessGroup> group_without_backend(const std::string& name) {
  auto group = registered_group(name);
  require(!group->hasBackends(), "the process group '", name, "' has a backend already");
  return group;
}

void set_backend(c10d::ProcessGroup& group, const c10::intrusive_ptr<AttachedBackend>& backend) {
  constexpr auto kCustom = c10d::ProcessGroup::BackendType::CUSTOM;
  group.setBackend(c10::kCPU, kCustom, backend);
  group.setDefaultBackend(kCustom);
}

}  // namespace

void attach_backend(const std::string& group_name, const Ranks& global_ranks,
                    const GroupOptions& options) {
  require(!options.join_stock && options.backend != "nccl" && !options.cuda_device,
          "the backend for torch.distributed takes CPU tensors, and needs all ranks to use it");
  const auto group = group_without_backend(group_name);
  require(global_ranks.empty() || std::ssize(global_ranks) == group->getSize(), "got ",
          global_ranks.size(), " global ranks for a group of ", group->getSize());
  require(
      std::ranges::all_of(global_ranks, [](int64_t rank) { return rank >= 0 && rank < INT_MAX; }),
      "a global rank is out of range");
  const auto formed = form_group(from_c10d_store(group->getStore()), group->getRank(),
                                 group->getSize(), options, global_ranks);
  set_backend(*group,
              c10::make_intrusive<AttachedBackend>(formed, C10dQueue::kOwner, global_ranks));
}

void attach_group(const std::string& group_name, const std::shared_ptr<Group>& ours) {
  require(!ours->options().join_stock, "a group that has joined stock ranks cannot be a backend");
  const auto group = group_without_backend(group_name);
  require(group->getRank() == ours->rank() && group->getSize() == ours->size(), "this is rank ",
          ours->rank(), " of ", ours->size(), ", but in the process group '", group_name,
          "' it is rank ", group->getRank(), " of ", group->getSize());
  set_backend(*group, c10::make_intrusive<AttachedBackend>(ours, C10dQueue::kUser, Ranks()));
}

std::shared_ptr<Store> store_of_group(const std::string& group_name) {
  return from_c10d_store(registered_group(group_name)->getStore());
}

}  // namespace ddpffi
