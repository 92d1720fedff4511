// Sees the calls that the process makes through stock torch.distributed.
#pragma once

#include <c10/core/DeviceType.h>

#include "tensor/cuda.h"

namespace ddpffi {

// Once. Hands to `issuer` each call on that device's tensors whose backend has `name` in its own.
void route_stock_calls(c10::DeviceType device, const char* name, Cuda::Issuer issuer);

}  // namespace ddpffi
