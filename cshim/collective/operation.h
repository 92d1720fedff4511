// What the library knows about each kind of call. operation.cpp has the table.
#pragma once

#include <cstdint>

namespace ddpffi {

// Messages stay last.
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

class Runner;
class Validator;

struct Operation {
  // The tensors that must be alike on all ranks. With kParts, each part's two ends must agree on
  // it.
  enum Compared : uint8_t { kOutputs, kInputs, kParts };
  // Whose outputs it writes.
  enum Written : uint8_t { kEveryRank, kRoot, kAllButRoot };

  // "all_reduce"
  const char* name;
  bool reduces = false;
  bool has_root = false;
  // Its tensors are separate ones of any dtypes, rather than replicas or parts.
  bool is_coalesced = false;
  Compared compared = kOutputs;
  Written written = kEveryRank;
  // Checks what is particular to it.
  void (*check)(const Validator&) = nullptr;
  // Null for a message.
  void (*run)(Runner&) = nullptr;
};

const Operation& operation(Op op);

}  // namespace ddpffi
