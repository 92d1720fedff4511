// Turns a request on GPU tensors into copies and NCCL calls.
#pragma once

#include "collective/request.h"
#include "tensor/cuda.h"

namespace ddpffi {

// Whether NCCL gives this request the meaning that ddpffi.h promises. Ranks whose calls match get
// the same answer.
bool suits_nccl(const Request& request);

struct NcclContext {
  int64_t rank;
  int64_t size;
  // Tensors on other GPUs pass through this one.
  int32_t device;
  // Returns once the call is on that GPU's current stream.
  std::function<void(const NcclCall&)> issue;
};

// Queues the request on the current streams. Adds to `held` the memory that must outlast that work.
void queue_on_nccl(const NcclContext& context, const Request& request, std::vector<Tensor>& held);

}  // namespace ddpffi
