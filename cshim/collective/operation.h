// What the library knows about each kind of call.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ddpffi {

// kSend and kRecv must stay last.
enum class Op : uint8_t {
  kBarrier,
  kAllReduce,
  kAllReduceCoalesced,
  kBroadcast,
  kBroadcastCoalesced,
  kReduce,
  kAllGather,
  kAllGatherIntoTensor,
  kGather,
  kScatter,
  kReduceScatter,
  kReduceScatterTensor,
  kAllToAll,
  kAllToAllSingle,
  kSend,
  kRecv,
};

constexpr bool is_point_to_point(Op op) { return op >= Op::kSend; }

struct Operation {
  // Which tensors must match on all ranks. With kParts, each part's sender and receiver must agree.
  enum Compared : uint8_t { kOutputs, kInputs, kParts };
  // The ranks whose outputs the call writes.
  enum Written : uint8_t { kEveryRank, kRoot, kAllButRoot };

  // "all_reduce"
  const char* name;
  bool reduces = false;
  bool has_root = false;
  // Its tensors are separate ones of any dtypes, rather than replicas or parts.
  bool is_coalesced = false;
  Compared compared = kOutputs;
  Written written = kEveryRank;
};

// Indexed by Op.
inline constexpr auto kOperations = std::to_array<Operation>({
    {.name = "barrier"},
    {.name = "all_reduce", .reduces = true},
    {.name = "all_reduce_coalesced", .reduces = true, .is_coalesced = true},
    {.name = "broadcast", .has_root = true, .written = Operation::kAllButRoot},
    {.name = "broadcast_coalesced",
     .has_root = true,
     .is_coalesced = true,
     .written = Operation::kAllButRoot},
    {.name = "reduce", .reduces = true, .has_root = true, .written = Operation::kRoot},
    {.name = "all_gather"},
    {.name = "all_gather_into_tensor", .compared = Operation::kInputs},
    {.name = "gather", .has_root = true, .compared = Operation::kParts},
    {.name = "scatter", .has_root = true, .compared = Operation::kParts},
    {.name = "reduce_scatter", .reduces = true, .compared = Operation::kInputs},
    {.name = "reduce_scatter_tensor", .reduces = true, .compared = Operation::kInputs},
    {.name = "all_to_all", .compared = Operation::kParts},
    {.name = "all_to_all_single", .compared = Operation::kParts},
    {.name = "send"},
    {.name = "recv"},
});
static_assert(kOperations.size() == static_cast<size_t>(Op::kRecv) + 1);

constexpr const Operation& operation(Op op) { return kOperations[static_cast<size_t>(op)]; }

}  // namespace ddpffi
