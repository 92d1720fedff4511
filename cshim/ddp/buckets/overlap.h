// Reduces buckets while backward is still running, which saves time on a network or a GPU.
#pragma once

#include <set>

#include "ddp/arrivals.h"
#include "ddp/buckets/comm_hook.h"

namespace ddpffi {

// Ranks reach a bucket at different points of backward, or never, so this has its own group, apart
// from the program's collectives. It reduces copies: if a gradient changes later, or backward
// raises, the bucket is only stale, and is reduced again. taken_gradients.h has the alternative.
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
  // What the next backward's launches assume.
  struct Terms {
    DdpBuiltinHook hook = DDP_HOOK_ALLREDUCE;
    // This rank's weight, the sum of all ranks', and what that makes of this rank's gradients.
    double weight = 1;
    double total_weight = 0;
    double factor = 1;
    bool takes_gradients = false;
  };
  struct Planned {
    Bucket* bucket;
    int64_t nccl_calls_before;
    // Those of the slots, if gradients are taken. The bucket may have others by the sync, or none.
    std::vector<std::weak_ptr<ModelTensor>> parameters{};
  };

  // While `all_stale` is set, all launched buckets count as stale, and more are launched only to
  // keep NCCL's order. The next plan clears it.
  Overlap(std::shared_ptr<Group> group, const Arrivals& arrivals, const std::atomic<double>& weight,
          std::atomic<bool>& all_stale)
      : group_(std::move(group)), arrivals_(arrivals), weight_(weight), all_stale_(all_stale) {}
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
  void plan(const std::vector<Bucket*>& buckets, const ModelTensors& parameters, const Terms& terms,
            bool nccl_calls_alike);
  size_t planned() const { return plan_.size(); }
  const Terms& terms() const { return terms_; }
  // Whether a sync must launch all buckets before the ranks agree on anything. On NCCL, a peer that
  // has launched more may be waiting for its GPU, and would never take part.
  bool launches_before_agreeing() const { return is_on_nccl_ || terms_.takes_gradients; }
  size_t launched() const { return launches_.size(); }

  // Call when a gradient of that bucket has been queued on this thread's stream.
  void on_arrival(const Bucket& bucket);
  // Call if gradients will change without notice. No bucket gets any before the sync.
  void defer_to_sync();
  // Call before any other NCCL call of this backward.
  void launch_due_buckets();
  // Launches buckets until `count` have been launched. Unless `with_gradients`, it sends zeros.
  void launch_up_to(size_t count, bool with_gradients);
  // Whether a launched bucket's gradients have changed since.
  bool is_stale(size_t index) const;
  bool has_sent_zeros(size_t index) const;
  // Whether buckets have taken gradients of this backward.
  bool has_taken_gradients() const { return taking_epochs_.contains(arrivals_.epoch()); }
  // Whether any taken gradients spoil the results: they are from a backward or sync that failed,
  // their weight has changed since, or they were never sent.
  bool has_taken_invalid_gradients() const;
  // Ends the plan. Returns the launched buckets, whose scratch memory holds the results. Work on a
  // GPU may still be running, and is added to `on_gpu`.
  std::vector<Planned> finish(Works& on_gpu);

 private:
  using Versions = std::vector<ModelTensor::GradientVersion>;
  struct Launch {
    Averaging averaging;
    // Each gradient's version when it was copied. Empty if zeros were sent.
    Versions versions;
    std::vector<int> arrival_counts;
  };

  std::vector<int> arrival_counts(const Bucket& bucket) const;
  bool may_send_early() const;
  bool next_is_due() const;
  bool is_full(const Bucket& bucket) const;
  // Returns false if the overlap has been abandoned.
  bool launch(bool with_gradients);
  void start_next(bool with_gradients);

  std::shared_ptr<Group> group_;
  const Arrivals& arrivals_;
  const std::atomic<double>& weight_;
  std::atomic<bool>& all_stale_;
  bool is_on_nccl_ = false;
  bool defers_to_sync_ = false;
  Terms terms_;
  std::vector<Planned> plan_;
  std::vector<Launch> launches_;
  // Those in which gradients were taken, since the plan was made.
  std::set<int64_t> taking_epochs_;
  // A bucket took its gradients, and then failed to start.
  bool has_dropped_gradients_ = false;
  // The streams on which gradients have arrived since the plan was made.
  std::vector<Stream> streams_;
};

}  // namespace ddpffi
