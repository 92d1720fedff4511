// Reduces buckets while backward is still running, which saves time on a network or a GPU.
#pragma once

#include "ddp/arrivals.h"
#include "ddp/comm_hook.h"

namespace ddpffi {

// Ranks reach a bucket at different points of backward, or never, so this has its own group, apart
// from the program's collectives. It reduces copies: if a gradient changes later, or backward
// raises, the bucket is only stale, and is reduced again.
//
// NCCL also needs all ranks to order the buckets and backward's other NCCL calls alike. So the plan
// says after how many of those calls each bucket is due, as seen in the last backward. A bucket is
// launched no sooner than that, and before the next such call even if it is not full.
//
// A backward that raises breaks that order, since each rank has launched other buckets by then, and
// some may not know that there was a backward. So the rank abandons this object, which ends the
// buckets' kernels on all ranks, and the next sync makes a new one.
class Overlap {
 public:
  // While `all_stale` is set, all launched buckets count as stale, and more are launched only to
  // keep NCCL's order. The next plan clears it.
  Overlap(std::shared_ptr<Group> group, const Arrivals& arrivals, std::atomic<bool>& all_stale)
      : group_(std::move(group)), arrivals_(arrivals), all_stale_(all_stale) {}
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;
  ~Overlap();

  // Every rank calls, so that backward need not connect. Does nothing twice, or without NCCL.
  void connect_nccl(int32_t gpu);
  bool is_on_nccl() const { return is_on_nccl_; }
  // Does nothing without NCCL or a plan, and does not block. No rank launches a bucket afterwards.
  void abandon();
  // Whether this rank has abandoned it, or has found out that another has.
  bool is_abandoned() const;
  // For the buckets on a GPU that the sync itself reduces.
  Group& group() { return *group_; }

  // Sets the buckets to launch in the next backward, in order, which must be equal on all ranks.
  // Unless the ranks' gradients arrived between the same NCCL calls, none is due before the sync.
  // The gradients are multiplied by `factor`.
  void plan(const std::vector<Bucket*>& buckets, DdpBuiltinHook hook, double factor,
            bool nccl_calls_alike);
  size_t planned() const { return plan_.size(); }
  bool planned_with(DdpBuiltinHook hook) const { return hook == hook_; }
  size_t launched() const { return launches_.size(); }

  // Call when a gradient of that bucket has been queued on this thread's stream.
  void on_arrival(const Bucket& bucket);
  // Call before any other NCCL call of this backward.
  void launch_due_buckets();
  // Launches buckets until `count` have been launched. Unless `with_gradients`, it sends zeros.
  void launch_up_to(size_t count, bool with_gradients);
  // Whether a launched bucket's gradients have changed since.
  bool is_stale(size_t index) const;
  // Ends the plan. Returns the launched buckets, whose scratch memory holds the results. Work on a
  // GPU may still be running, and is added to `on_gpu`.
  std::vector<Bucket*> finish(Works& on_gpu);

 private:
  using Versions = std::vector<ModelTensor::GradientVersion>;
  struct Planned {
    Bucket* bucket;
    int64_t nccl_calls_before;
  };
  struct Launch {
    Averaging averaging;
    // Each gradient's version when it was copied. Empty if zeros were sent.
    Versions versions;
    std::vector<int> arrival_counts;
  };

  std::vector<int> arrival_counts(const Bucket& bucket) const;
  bool next_is_due() const;
  bool is_full(const Bucket& bucket) const;
  // Returns false if the overlap has been abandoned.
  bool launch(bool with_gradients);
  void start_next(bool with_gradients);

  std::shared_ptr<Group> group_;
  const Arrivals& arrivals_;
  std::atomic<bool>& all_stale_;
  bool is_on_nccl_ = false;
  DdpBuiltinHook hook_ = DDP_HOOK_ALLREDUCE;
  double factor_ = 1;
  std::vector<Planned> plan_;
  std::vector<Launch> launches_;
  // The streams on which gradients have arrived since the plan was made.
  std::vector<Stream> streams_;
};

}  // namespace ddpffi
