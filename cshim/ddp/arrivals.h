// When and how often each parameter's gradient arrives between two syncs.
#pragma once

#include <atomic>

#include "ddp/model.h"

namespace ddpffi {

class Arrivals {
 public:
  void note(ModelTensor& parameter, Arrival arrival);
  // Any thread may call this.
  void reset() {
    start_ = clock_.load();
    nccl_calls_ = 0;
    ++epoch_;
  }
  // Changes at the end of each sync, and when a backward raises.
  int64_t epoch() const { return epoch_; }
  // Counts an NCCL call that is not one of the reducer's own. See Overlap.
  void note_nccl_call() { ++nccl_calls_; }
  // Makes the next backward expect as many gradients for each parameter as this one gave.
  void learn(const ModelTensors& parameters) const;

  bool any() const { return clock_ > start_; }
  int count(const ModelTensor& parameter) const {
    return parameter.arrivals.latest > start_ ? parameter.arrivals.count : 0;
  }
  bool had_gradient(const ModelTensor& parameter) const {
    return parameter.arrivals.latest_gradient > start_;
  }
  bool is_complete(const ModelTensor& parameter) const {
    return count(parameter) >= parameter.arrivals.expected || !parameter.form().requires_grad;
  }
  int64_t nccl_calls() const { return nccl_calls_; }
  int64_t nccl_calls_before(const ModelTensor& parameter) const {
    return count(parameter) > 0 ? parameter.arrivals.nccl_calls : 0;
  }
  // Equal on two ranks if nccl_calls_before() is equal for every parameter.
  uint64_t nccl_calls_hash(const ModelTensors& parameters) const;

  // Every rank calls, and gets the parameters' indices in the order in which their gradients were
  // complete on all ranks. Those that got none come last.
  std::vector<size_t> agree_on_order(Group& group, const ModelTensors& parameters) const;

 private:
  std::atomic<int64_t> clock_{0};
  std::atomic<int64_t> start_{0};
  std::atomic<int64_t> nccl_calls_{0};
  std::atomic<int64_t> epoch_{0};
};

// The order to assume until one is known: from the last parameter to the first.
std::vector<size_t> reverse_order(size_t count);

}  // namespace ddpffi
