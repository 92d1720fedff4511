// One rank's share of an epoch's samples.
#pragma once

#include <span>

#include "ddpffi.h"

namespace ddpffi {

class Shard {
 public:
  Shard(int64_t sample_count, int64_t rank, int64_t size, const DdpShardOptions& options);

  int64_t length() const;
  // Takes length() of them.
  void fill(std::span<int64_t> indices) const;
  // Has the next collective of each group that these may be the ranks of compare their shards.
  void announce_pass() const;

 private:
  uint32_t seed() const;

  int64_t sample_count_;
  int64_t rank_;
  int64_t size_;
  DdpShardOptions options_;
};

}  // namespace ddpffi
