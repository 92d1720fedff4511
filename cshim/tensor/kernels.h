// Element-wise reductions of several arrays into one, and copies.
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

// Null if the operation has no meaning for the dtype.
ReduceKernel find_kernel(Dtype dtype, DdpReduceOp op);

// A reduction of two sources, and a copy that shares its pass over the memory. `output` and
// `copy_to` may each be exactly one of the sources.
struct PairPass {
  std::byte* output = nullptr;
  const std::byte* first = nullptr;
  const std::byte* second = nullptr;
  std::byte* copy_to = nullptr;
  // Null for the result.
  const std::byte* copy_from = nullptr;
  // With `copy_from`: writes `output` past the cache. The caller must finish with a store fence.
  bool streams_output = false;
};
using PairKernel = void (*)(const PairPass& pass, size_t bytes);

// Only for sums and means of floats; otherwise null. It gives the same bits as find_kernel's.
PairKernel find_pair_kernel(const Reduction& reduction);

// Between float32 and `half`, which is float16 or bfloat16. The two do not overlap.
void widen_halves(Dtype half, float* to, const std::byte* from, size_t count);
void narrow_to_halves(Dtype half, std::byte* to, const float* from, size_t count);

// For one part after another of a long copy: it starts to fetch the next part. Stores that go past
// the cache need a fence before another thread may rely on them.
using CopyKernel = void (*)(std::byte* to, const std::byte* from, size_t bytes);
CopyKernel find_copy_kernel(bool past_cache);
// In one pass, copies a box that a peer has filled to `to`, and refills it. With no `from`, it
// only writes to each of the box's cache lines.
using SwapKernel = void (*)(std::byte* to, std::byte* box, const std::byte* from, size_t bytes);
SwapKernel find_swap_kernel(bool past_cache);

// The instructions that the kernels use on this processor: "avx512", "avx2" or "baseline".
// DDPFFI_VECTOR_LEVEL can lower it.
const char* vector_level();

}  // namespace ddpffi
