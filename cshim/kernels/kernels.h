// Element-wise reductions of several arrays into one.
#pragma once

#include <span>

#include "base/dtype.h"
#include "ddpffi.h"

namespace ddpffi {

struct Reduction {
  Dtype dtype = DDP_FLOAT32;
  DdpReduceOp op = DDP_SUM;
  // What DDP_AVG divides the sum by.
  int64_t divisor = 1;
  // For DDP_PREMUL_SUM, one for each source.
  std::span<const double> factors;
};

// Combines `bytes` bytes of the sources, in their order, so equal inputs give equal bits. `output`
// may be exactly one of the sources.
using ReduceKernel = void (*)(std::byte* output, std::span<const std::byte* const> sources,
                              size_t bytes, const Reduction& reduction);

// Null if the operation has no meaning for the dtype.
ReduceKernel find_kernel(Dtype dtype, DdpReduceOp op);

// The instructions that the kernels use on this processor: "avx512", "avx2" or "baseline".
// DDPFFI_VECTOR_LEVEL can lower it.
const char* vector_level();

}  // namespace ddpffi
