// Element-wise reductions of several arrays into one, and copies.
#pragma once

#include "tensor/kernel_types.h"

namespace ddpffi {

// Null if the operation has no meaning for the dtype.
ReduceKernel find_kernel(Dtype dtype, DdpReduceOp op);

// Only for sums and means of floats; otherwise null. It gives the same bits as find_kernel's.
PairKernel find_pair_kernel(const Reduction& reduction);

// The build of the kernels that suits this processor.
const VectorKernels& vector_kernels();

// With `past_cache` the stores are streaming ones, which need a fence before others read them.
CopyKernel find_copy_kernel(bool past_cache);
SwapKernel find_swap_kernel(bool past_cache);

// The instructions that the kernels use on this processor: "avx512", "avx2" or "baseline".
// DDPFFI_VECTOR_LEVEL can lower it.
const char* vector_level();

}  // namespace ddpffi
