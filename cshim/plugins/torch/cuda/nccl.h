// Calls NCCL directly, since c10d's backend for it blocks while it connects, and has a watchdog
// that ends the process.
#pragma once

#include "tensor/cuda.h"

namespace ddpffi {

// See Cuda.
bool torch_has_nccl();
std::string make_nccl_id();
std::unique_ptr<Nccl> connect_nccl(const std::string& id, int32_t rank, int32_t size,
                                   int32_t device);

}  // namespace ddpffi
