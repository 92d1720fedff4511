// A reduction of some ranks' values, and then of those partial results. Partial results of half
// types are float32, so that the result is rounded only once.
#pragma once

#include "tensor/kernels.h"
#include "transport/pieces.h"

namespace ddpffi {

struct TwoStepReduction {
  explicit TwoStepReduction(const Reduction& whole)
      : whole(whole),
        half(real_part(whole.dtype)),
        scale((half == DDP_FLOAT16 || half == DDP_BFLOAT16) && whole.op != DDP_MIN &&
                      whole.op != DDP_MAX
                  ? 2
                  : 1),
        partial{scale == 1                ? whole.dtype
                : is_complex(whole.dtype) ? DDP_COMPLEX64
                                          : DDP_FLOAT32,
                whole.op == DDP_AVG || whole.op == DDP_PREMUL_SUM ? DDP_SUM : whole.op,
                1,
                {}} {}

  // The exact mean of integers needs more bits than a partial sum has.
  bool is_exact() const { return whole.op != DDP_AVG || !is_integer(whole.dtype); }

  void widen(std::byte* to, Bytes from) const {
    if (scale == 1) return stage(to, from);
    vector_kernels().widen(half, reinterpret_cast<float*>(to), from.data(), from.size() / 2);
  }

  // Computes `result` from `total`, which combines all partial results and may be overwritten.
  void finish(Bytes result, Bytes total) const {
    if (whole.op == DDP_AVG) {
      const std::byte* sum = total.data();
      find_kernel(partial.dtype, DDP_AVG)(total.data(), {&sum, 1}, total.size(), whole);
    }
    if (scale == 1) return copy_bytes(result, total.data());
    vector_kernels().narrow(half, result.data(), reinterpret_cast<float*>(total.data()),
                            result.size() / 2);
  }

  const Reduction& whole;
  const Dtype half;
  // The size of a partial result, as a multiple of the size of the result.
  const size_t scale;
  // How partial results are combined.
  const Reduction partial;
};

}  // namespace ddpffi
