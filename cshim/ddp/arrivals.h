// When and how often each parameter's gradient arrives between two syncs.
#pragma once

#include <atomic>

#include "ddp/model.h"

namespace ddpffi {

class Arrivals {
 public:
  void note(ModelTensor& parameter, Arrival arrival);
  // From any thread.
  void start_afresh() {
    start_ = clock_.load();
    nccl_calls_ = 0;
  }
  // One that is not the reducer's own. See Overlap.
  void note_nccl_call() { ++nccl_calls_; }
  // Expects of the next backward what this one did.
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
  // Equal on two ranks if that is, for all parameters.
  uint64_t nccl_calls_hash(const ModelTensors& parameters) const;

  // Every rank calls, and gets the parameters' indices in the order in which their gradients were
  // complete on all ranks. Those that got none come last.
  std::vector<size_t> agree_on_order(Group& group, const ModelTensors& parameters) const;

 private:
  std::atomic<int64_t> clock_{0};
  std::atomic<int64_t> start_{0};
  std::atomic<int64_t> nccl_calls_{0};
};

// The order to assume until one is known: from the last parameter to the first.
std::vector<size_t> reverse_order(size_t count);

}  // namespace ddpffi
