// Reduces buckets while backward is still running, where waiting on a network makes that pay.
#pragma once

#include "ddp/arrivals.h"
#include "ddp/comm_hook.h"

namespace ddpffi {

// Ranks get to a bucket at different points of backward, or never, so this has a group of its own,
// apart from any collectives of the user's. It reduces copies: if a gradient changes after all, or
// backward raises, the bucket is merely stale and is reduced again.
class Overlap {
 public:
  // Once `spoiled` is set, what has been launched no longer counts, and nothing more is before
  // catch_up(). The next plan clears it.
  Overlap(std::shared_ptr<Group> group, const Arrivals& arrivals, std::atomic<bool>& spoiled)
      : group_(std::move(group)), arrivals_(arrivals), spoiled_(spoiled) {}
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;
  ~Overlap();

  // The buckets to launch in the next backward, in order. The same on every rank.
  void plan(const std::vector<Bucket*>& buckets, DdpBuiltinHook hook);
  size_t planned() const { return plan_.size(); }
  bool planned_with(DdpBuiltinHook hook) const { return hook == hook_; }
  size_t launched() const { return flights_.size(); }

  void launch_full_buckets();
  // Whether a launched bucket's gradients have changed since.
  bool is_stale(size_t flight) const;

  // Launches until `count` have been, and waits for them. Returns those buckets, whose spare memory
  // holds the results. Unless `with_gradients`, what it launches is zeros.
  std::vector<Bucket*> catch_up(size_t count, bool with_gradients);

 private:
  // With the gradient's count of arrivals.
  using Version = std::pair<ModelTensor::GradientVersion, int>;
  struct Flight {
    Averaging averaging;
    std::vector<Version> versions;
  };

  std::vector<Version> versions_of(const Bucket& bucket) const;
  bool is_full(const Bucket& bucket) const;
  void launch(bool with_gradients);

  std::shared_ptr<Group> group_;
  const Arrivals& arrivals_;
  std::atomic<bool>& spoiled_;
  DdpBuiltinHook hook_ = DDP_HOOK_ALLREDUCE;
  std::vector<Bucket*> plan_;
  std::vector<Flight> flights_;
};

}  // namespace ddpffi
