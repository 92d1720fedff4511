// One call on a group, as data: what it is, whether it is valid, and how to tell it from another.
#pragma once

#include <array>
#include <vector>

#include "collective/operation.h"
#include "tensor/tensor.h"
#include "transport/transport.h"

namespace ddpffi {

// By DdpReduceOp.
inline constexpr std::array kReduceOpNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                              "BAND", "BOR", "BXOR",    "PREMUL_SUM"};

// "all_reduce"
inline const char* op_name(Op op) { return operation(op).name; }

struct GpuCall;
enum class ThreadSwitch : uint8_t;

// Is told when a collective begins to run, after its time in any queue, and when it stops. That
// happens on the thread that runs it, which must not wait for the runtime's lock.
class RunObserver {
 public:
  virtual void on_run() = 0;
  virtual void on_stop() noexcept = 0;

 protected:
  ~RunObserver() = default;
};

struct Request {
  explicit Request(Op op) : op(op) {}

  Op op;
  // A call that works in place has its tensors here, even on a rank that only reads them.
  Tensors outputs;
  Tensors inputs;

  int32_t reduce_op = DDP_SUM;
  double premul_factor = 0;
  // Lets NCCL round that factor to a half type, which saves a pass. All ranks must set it alike.
  bool may_round_factor = false;
  // What DDP_AVG divides by. 0 means the number of tensors summed.
  int64_t divisor = 0;
  // Lets an all-reduce that averages float32 lose precision between hosts.
  std::optional<Quantization> quantization;
  // For send and recv, the other rank.
  int64_t root = 0;
  int64_t root_tensor = 0;
  int64_t tag = 0;
  int64_t buffer_size = 0;
  // Rows for each rank. Empty means equal parts.
  std::vector<int64_t> output_splits;
  std::vector<int64_t> input_splits;

  // 0 means the group's.
  Millis timeout{0};
  // If not 0, see WaitContext::be_patient.
  Millis patience{0};
  void* stream = nullptr;
  // Makes a barrier wait for the caller's streams, as one that the program calls does.
  bool awaits_gpus = false;
  // Set by GpuBackend::prepare, and only on a request that has to do with a GPU.
  std::shared_ptr<GpuCall> gpu;
  // Says whose call this is, if not the user's. Ranks must agree on it, and errors show it.
  // The group's history keeps the pointer, so it must be a literal.
  const char* label = nullptr;
  // An earlier call has shown that the ranks agree on this one.
  bool agreed = false;
  // The tag is negative, so that it matches none of the program's messages.
  bool has_private_tag = false;
  // The number of values in a message of byte strings. Both ends must agree on it.
  std::optional<int64_t> value_count;
  // The call came from torch.distributed. There tensors match if they have equally many elements,
  // and a message's timeout starts with the wait for it.
  bool is_from_c10d = false;
  // It runs as a blocking call, for a Work that has already been returned to the program.
  bool is_deferred = false;
  // The library makes this call in some runs of a program and not in others, so the call hook is
  // not told of it.
  bool depends_on_timing = false;
  // Set on the thread that makes the call.
  std::optional<ThreadSwitch> thread_switch;
  // When the call first entered a queue, or 0.
  Ticks queued_at = 0;
  std::shared_ptr<RunObserver> observer;

  const char* name() const { return label != nullptr ? label : op_name(op); }
  bool reduces() const { return operation(op).reduces; }
  bool has_root() const { return operation(op).has_root; }
  // The outputs that travel together. A reduction reads all its tensors before it writes any, in
  // case they overlap, and so has one batch for each dtype. A broadcast packs neighbours of any
  // dtype until its buffer is full.
  std::vector<std::vector<Tensor>> batches() const;
  // Whether this rank's call writes `outputs[index]`.
  bool writes(size_t index, int64_t rank) const;
  // The first tensor, or null.
  const Tensor* any_tensor() const;
};

// These take a valid request.
Signature signature_of(const Request& request, int64_t rank, int64_t size);
// "all_reduce(float32[100, 8], op=SUM)"
std::string describe(const Request& request);
// Returns the request's entry for the call log.
CallRecord record_of(const Request& request, uint64_t hash = 0);
// The elements of all_to_all_single's tensor that belong to `rank`.
int64_t split_count(const Tensor& tensor, const std::vector<int64_t>& splits, int64_t rank,
                    int64_t size);

// For a call that no Request describes.
Signature signature_of(std::string_view description);

}  // namespace ddpffi
