// The first part of a sync, in which the ranks compare their states and decide what to reduce.
#pragma once

#include "ddp/sync.h"

namespace ddpffi {

struct Synchronizer::Agreement {
  Role role;
  uint64_t parameters_hash = 0;
  int64_t active_ranks = 0;
  int64_t divisor = 0;
  // What this rank multiplies its gradients by, so that their plain mean is the weighted one.
  double factor = 1;
  double weight = 1;
  double total_weight = 0;
  // Of the ranks that are not out of inputs.
  double active_weight = 0;
  bool has_same_weights = true;
  // These two say whether that is so on any rank. See Overlap.
  bool has_taken_gradients = false;
  bool has_taken_invalid_gradients = false;
  size_t launched = 0;
  bool saw_arrivals = false;
  bool caches_alike = false;
  bool nccl_calls_alike = false;
  bool realigns_parameters = false;
  // What the sync has started on GPUs, to wait for once at its end.
  Works on_gpu{};
  // A GradientState for each parameter, then whether each planned bucket is stale.
  std::vector<uint8_t> states{};
  size_t parameter_count = 0;

  bool out_of_inputs() const { return role != Role::kTraining; }
  bool takes_result() const { return role != Role::kOutOfInputs; }
  uint8_t kinds(size_t index) const {
    return states[index] & (ModelTensor::kDense | ModelTensor::kSparse);
  }
  bool is_dense(const Bucket::Slot& slot) const {
    return (states[slot.parameter_index] & ModelTensor::kDense) != 0;
  }
  bool is_stale(size_t index) const { return states[parameter_count + index] != 0; }
};

}  // namespace ddpffi
