#include "ddp/shard.h"

#include <numeric>
#include <random>
#include <vector>

#include "group/open_groups.h"

namespace ddpffi {
namespace {

constexpr int64_t kMaxSamples = int64_t{1} << 40;

// What torch.randperm gives from this seed. For long orders torch draws 64 bits at a time, and
// swaps backward, since the remainders of 32 would be visibly biased.
std::vector<int64_t> shuffled_order(int64_t count, uint32_t seed) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 draw(seed);
  const bool is_long = order.size() >= UINT32_MAX / 20;
  for (size_t place = 0; place < order.size(); ++place) {
    const uint64_t bits = draw();
    const size_t other =
        is_long ? (bits << 32 | draw()) % (place + 1) : place + bits % (order.size() - place);
    std::swap(order[place], order[other]);
  }
  return order;
}

}  // namespace

Shard::Shard(int64_t sample_count, int64_t rank, int64_t size, const DdpShardOptions& options)
    : sample_count_(sample_count), rank_(rank), size_(size), options_(options) {
  require(sample_count >= 0 && sample_count <= kMaxSamples,
          "the number of samples must be from 0 to 2^40, but is ", sample_count);
  require(size >= 1 && size <= kMaxSamples, "the number of ranks must be from 1 to 2^40, but is ",
          size);
  require(rank >= 0 && rank < size, "the rank must be from 0 to ", size - 1, ", but is ", rank);
  require(options.start >= 0, "the start cannot be negative, but is ", options.start);
  require(options.tail >= DDP_TAIL_PAD && options.tail <= DDP_TAIL_UNEVEN, "unknown tail ",
          options.tail, ": use a DdpShardTail constant");
}

int64_t Shard::length() const {
  // A padded epoch ends past its last sample.
  const int64_t left = std::max<int64_t>(sample_count_ - options_.start, 0);
  const int64_t extra = left % size_;
  const bool has_one_more =
      options_.tail == DDP_TAIL_PAD ? extra > 0 : options_.tail == DDP_TAIL_UNEVEN && rank_ < extra;
  return left / size_ + (has_one_more ? 1 : 0);
}

uint32_t Shard::seed() const {
  return static_cast<uint32_t>(options_.seed) + static_cast<uint32_t>(options_.epoch);
}

void Shard::announce_pass() const {
  if (size_ == 1) return;
  const SamplerPass pass{
      rank_, concat(options_.skip_shuffle != 0 ? "unshuffled"
                                               : concat("shuffled with seed + epoch = ", seed()),
                    options_.start > 0 ? concat(", from sample ", options_.start) : "")};
  const auto groups = open_groups();
  // A rank number that differs from the group's shows a mistake only if the group is the whole job.
  const bool takes_any_rank = std::ranges::none_of(groups, [&](const auto& group) {
    return group->size() > size_ || (group->size() == size_ && group->rank() == rank_);
  });
  for (const auto& group : groups) {
    if (group->size() == size_ && (takes_any_rank || group->rank() == rank_)) {
      group->recent_passes().note(sample_count_, pass, group->rank());
    }
  }
}

void Shard::fill(std::span<int64_t> indices) const {
  if (indices.empty()) return;
  const std::vector<int64_t> order =
      shuffled_order(options_.skip_shuffle != 0 ? 0 : sample_count_, seed());
  int64_t place = options_.start + rank_;
  for (int64_t& index : indices) {
    place %= sample_count_;
    index = order.empty() ? place : order[place];
    place += size_;
  }
}

}  // namespace ddpffi
