// Finds out whether the ranks still hold the same parameters, from a few elements of each.
#pragma once

#include "ddp/model.h"

namespace ddpffi {

class ReplicaCheck {
 public:
  // Reads other elements in each sync. Returns a hash of them, which is never 0.
  uint64_t take_sample(const ModelTensors& parameters, int64_t sync);
  // Every rank calls if the hashes differ, even one that took no sample. All get the same answer:
  // a mismatch, or nothing if rounding explains the difference.
  std::optional<Error> compare(Group& group, const ModelTensors& parameters, int64_t sync,
                               bool took_sample);

 private:
  double tolerance(Dtype dtype, double magnitude) const;

  std::vector<double> sample_;
  // Rounding adds up. Ranks that round alike never count any, and keep the finest tolerance.
  int64_t inexact_syncs_ = 0;
};

}  // namespace ddpffi
