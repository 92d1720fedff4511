// The kernels that are built once for each instruction set.
#pragma once

#include "tensor/kernels.h"

namespace ddpffi {

struct VectorKernels {
  ReduceKernel (*find_float_kernel)(Dtype dtype, DdpReduceOp op);
  PairKernel (*find_float_pair_kernel)(Dtype dtype, bool averages);
  decltype(&widen_halves) widen;
  decltype(&narrow_to_halves) narrow;
  CopyKernel copy;
  CopyKernel stream;
  SwapKernel swap;
  SwapKernel swap_and_stream;
};

#ifdef __x86_64__
extern const VectorKernels kAvx2Kernels;
extern const VectorKernels kAvx512Kernels;
#endif

}  // namespace ddpffi
