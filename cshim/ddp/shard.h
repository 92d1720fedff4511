// One rank's share of an epoch's samples.
#pragma once

#include <span>

#include "ddpffi.h"

namespace ddpffi {

class Shard {
 public:
  Shard(int64_t sample_count, int64_t rank, int64_t size, const DdpShardOptions& options);

  int64_t length() const;
  // `indices` must have length() elements.
  void fill(std::span<int64_t> indices) const;
  // Makes the ranks compare their shards in the next collective of any group that these may be for.
  void announce_pass() const;

 private:
  uint32_t seed() const;

  int64_t sample_count_;
  int64_t rank_;
  int64_t size_;
  DdpShardOptions options_;
};

}  // namespace ddpffi
