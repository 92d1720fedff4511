// Finds out whether the ranks still hold the same parameters, from a few elements of each.
#pragma once

#include "ddp/model.h"

namespace ddpffi {

// Equal on ranks that can be expected to get the same bits from the same optimizer step.
uint64_t arithmetic_hash();

// Rounding differences add up, in half types to much of a weight, so parameters are sent again.
inline constexpr int64_t kInexactSyncsPerBroadcast = 64;

class ReplicaCheck {
 public:
  // What the ranks have told each other of one sync.
  struct SyncInfo {
    int64_t sync;
    // The lowest rank that took a sample.
    int64_t leader;
    bool took_sample;
    bool has_new_parameters;
    bool arithmetic_differs;
  };

  // Reads other elements in each sync. Returns a hash of them, which is never 0.
  uint64_t take_sample(const ModelTensors& parameters, int64_t sync);
  // Every rank calls, with a sample or not, if the hashes differ or a parameter is new. All get the
  // same answer: a mismatch, or nothing if rounding explains the difference.
  std::optional<Error> compare(Group& group, const ModelTensors& parameters, const SyncInfo& info);

 private:
  static constexpr size_t kSampled = 8;

  // The samples of one parameter.
  struct Record {
    std::array<int64_t, kSampled> elements{};
    std::array<double, kSampled> values{};
    // The last sync that read it.
    int64_t sync = 0;
    // The largest element that has been read.
    double magnitude = 0;
    // The square of how far one step has moved an element lately.
    double squared_step = 0;
    // The sum of `squared_step` over the syncs in which the ranks' bits have differed.
    double squared_steps = 0;
    // The same sum over about the last kInexactSyncsPerBroadcast syncs.
    double recent_squared_steps = 0;
  };

  std::vector<uint8_t> sample_widest_differences(Group& group, const ModelTensors& parameters,
                                                 const SyncInfo& info);
  double tolerance(const ModelTensor::Form& form, double magnitude, double travel,
                   const SyncInfo& info) const;

  std::vector<Record> records_;
  // The tolerance grows from this sync on. It stays unset while the ranks' bits are equal.
  std::optional<int64_t> first_inexact_sync_;
};

}  // namespace ddpffi
