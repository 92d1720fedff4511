// Sees the calls that the process makes through stock torch.distributed.
#pragma once

#include <c10/core/DeviceType.h>

#include "tensor/cuda.h"

namespace ddpffi {

// Call once. Passes to `issuer` each call on that device's tensors whose backend's name has `name`.
void route_c10d_calls(c10::DeviceType device, const char* name, Cuda::Issuer issuer);

}  // namespace ddpffi
