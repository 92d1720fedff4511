// The signatures and arguments of the kernels.
#pragma once

#include <span>

#include "ddpffi.h"
#include "tensor/dtype.h"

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

// A reduction of two sources, and a copy that shares its pass over the memory. `output` and
// `copy_to` may each be exactly one of the sources.
struct PairPass {
  std::byte* output = nullptr;
  const std::byte* first = nullptr;
  const std::byte* second = nullptr;
  std::byte* copy_to = nullptr;
  // What is copied to `copy_to`. If this is null, the result is.
  const std::byte* copy_from = nullptr;
  // With `copy_from`, writes `output` with streaming stores. The caller must then fence the stores.
  bool streams_output = false;
};
using PairKernel = void (*)(const PairPass& pass, size_t bytes);

// Copies one part of a long copy, and starts to prefetch the next part.
using CopyKernel = void (*)(std::byte* to, const std::byte* from, size_t bytes);
// In one pass, copies `staging`, which a peer has filled, to `to`, and refills it from `from`. If
// `from` is null, it only dirties each cache line of `staging`.
using SwapKernel = void (*)(std::byte* to, std::byte* staging, const std::byte* from, size_t bytes);

// Quantized values lie in blocks, each of which is a float32 scale and then this many codes.
inline constexpr size_t kQuantizedBlock = 64;

constexpr size_t quantized_size(size_t count, int bits) {
  return (count + kQuantizedBlock - 1) / kQuantizedBlock *
         (sizeof(float) + kQuantizedBlock * bits / 8);
}

struct QuantizeKernels {
  // Quantizes `values` plus `last_errors`, and writes what that has lost to `errors`. NaN and
  // infinity are kept as they are, with no error.
  void (*encode)(std::byte* to, std::span<const float> values, const float* last_errors,
                 float* errors);
  void (*add)(std::span<float> sums, const std::byte* from);
  // Returns whether all values are finite.
  bool (*decode)(std::span<float> values, const std::byte* from, float divisor);
};

// The kernels that are built once for each instruction set.
struct VectorKernels {
  ReduceKernel (*find_float_kernel)(Dtype dtype, DdpReduceOp op);
  PairKernel (*find_float_pair_kernel)(Dtype dtype, bool averages);
  // Between float32 and `half`, which is float16 or bfloat16. The two do not overlap.
  void (*widen)(Dtype half, float* to, const std::byte* from, size_t count);
  void (*narrow)(Dtype half, std::byte* to, const float* from, size_t count);
  CopyKernel copy;
  CopyKernel stream;
  SwapKernel swap;
  SwapKernel swap_and_stream;
  QuantizeKernels int8;
  QuantizeKernels int4;
};

#ifdef __x86_64__
extern const VectorKernels kAvx2Kernels;
extern const VectorKernels kAvx512Kernels;
#endif

}  // namespace ddpffi
