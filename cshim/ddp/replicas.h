// Finds out whether the ranks still hold the same parameters, from a few elements of each.
#pragma once

#include "ddp/model.h"

namespace ddpffi {

// Equal on ranks that can be expected to get the same bits from the same optimizer step.
uint64_t arithmetic_hash();

// Rounding that differs adds up, in a half type to a large part of a weight.
inline constexpr int64_t kInexactSyncsPerBroadcast = 64;

class ReplicaCheck {
 public:
  // What the ranks have told each other of one sync.
  struct Occasion {
    int64_t sync;
    // The lowest rank that took a sample.
    int64_t leader;
    bool took_sample;
    bool has_new_parameters;
    bool arithmetic_differs;
  };

  // Reads other elements in each sync. Returns a hash of them, which is never 0.
  uint64_t take_sample(const ModelTensors& parameters, int64_t sync);
  // Every rank calls if the hashes differ or a parameter is new, even one that took no sample. All
  // get the same answer: a mismatch, or nothing if rounding explains the difference.
  std::optional<Error> compare(Group& group, const ModelTensors& parameters,
                               const Occasion& occasion);

 private:
  static constexpr size_t kSampled = 8;

  // Of one parameter.
  struct Record {
    std::array<int64_t, kSampled> elements{};
    std::array<double, kSampled> values{};
    // The last sync that read it.
    int64_t sync = 0;
    // The largest element that has been read.
    double magnitude = 0;
    // The square of how far one step has moved an element lately.
    double squared_step = 0;
    // The sum of those over the syncs in which the ranks' bits have differed.
    double squared_steps = 0;
    // Their sum over about the last kInexactSyncsPerBroadcast syncs.
    double recent_squared_steps = 0;
  };

  std::vector<uint8_t> sample_widest_differences(Group& group, const ModelTensors& parameters,
                                                 const Occasion& occasion);
  double tolerance(const ModelTensor::Form& form, double magnitude, double travel,
                   const Occasion& occasion) const;

  std::vector<Record> records_;
  // Rounding adds up from here. Ranks that round alike never get here, and keep the finest
  // tolerance.
  std::optional<int64_t> first_inexact_sync_;
};

}  // namespace ddpffi
