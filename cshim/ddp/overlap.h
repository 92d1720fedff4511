// Reduces buckets while backward is still running, where waiting on a network or a GPU makes that
// pay.
#pragma once

#include "ddp/arrivals.h"
#include "ddp/comm_hook.h"

namespace ddpffi {

// Ranks get to a bucket at different points of backward, or never, so this has a group of its own,
// apart from any collectives of the user's. It reduces copies: if a gradient changes after all, or
// backward raises, the bucket is merely stale and is reduced again.
//
// NCCL needs more: one order on all ranks for the buckets and the other calls that backward makes.
// So the plan also says after how many of those calls each bucket is due, as the last backward had
// it. A bucket goes no sooner, and before the next such call even if it is not full.
class Overlap {
 public:
  // Once `spoiled` is set, what has been launched no longer counts, and nothing more is unless the
  // order needs it. The next plan clears it.
  Overlap(std::shared_ptr<Group> group, const Arrivals& arrivals, std::atomic<bool>& spoiled)
      : group_(std::move(group)), arrivals_(arrivals), spoiled_(spoiled) {}
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;
  ~Overlap();

  // Every rank calls, so that backward need not. Does nothing the second time, or without NCCL.
  void connect_nccl(int32_t gpu);
  bool is_on_nccl() const { return is_on_nccl_; }
  // For the buckets on a GPU that the sync itself reduces.
  Group& group() { return *group_; }

  // The buckets to launch in the next backward, in order. The same on every rank. Unless the ranks'
  // gradients came between the same NCCL calls, none is due before the sync.
  void plan(const std::vector<Bucket*>& buckets, DdpBuiltinHook hook, bool came_alike);
  size_t planned() const { return plan_.size(); }
  bool planned_with(DdpBuiltinHook hook) const { return hook == hook_; }
  size_t launched() const { return flights_.size(); }

  // When a gradient of that bucket has arrived, on this thread's stream.
  void on_arrival(const Bucket& bucket);
  // Before another NCCL call of this backward.
  void launch_due_buckets();
  // Until `count` have been launched. Unless `with_gradients`, what it launches is zeros.
  void launch_up_to(size_t count, bool with_gradients);
  // Whether a launched bucket's gradients have changed since.
  bool is_stale(size_t flight) const;
  // Ends the plan. Returns the launched buckets, whose spare memory holds the results, and adds to
  // `on_gpu` the work for which so far only the streams wait.
  std::vector<Bucket*> land(Works& on_gpu);

 private:
  using Versions = std::vector<ModelTensor::GradientVersion>;
  struct Planned {
    Bucket* bucket;
    int64_t nccl_calls_before;
  };
  struct Flight {
    Averaging averaging;
    // Of each gradient when it was copied. Empty if zeros were sent.
    Versions versions;
    std::vector<int> arrival_counts;
  };

  std::vector<int> arrival_counts(const Bucket& bucket) const;
  int64_t nccl_calls_before(const Bucket& bucket) const;
  bool next_is_due() const;
  bool is_full(const Bucket& bucket) const;
  void launch(bool with_gradients);

  std::shared_ptr<Group> group_;
  const Arrivals& arrivals_;
  std::atomic<bool>& spoiled_;
  bool is_on_nccl_ = false;
  DdpBuiltinHook hook_ = DDP_HOOK_ALLREDUCE;
  std::vector<Planned> plan_;
  std::vector<Flight> flights_;
  // On which gradients have arrived since the plan was made.
  std::vector<Stream> streams_;
};

}  // namespace ddpffi
