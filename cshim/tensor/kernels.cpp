#include "tensor/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>
#include <cstdlib>
#include <string_view>

#include "base/variables.h"
#include "tensor/kernel_loops.h"

namespace ddpffi {
namespace {

struct VectorLevel {
  const char* name;
  VectorKernels kernels;
};

VectorLevel detect_level() {
#ifdef __x86_64__
  const std::string limit = lower_case(variable("DDPFFI_VECTOR_LEVEL").value_or(""));
  // Clang 16's __builtin_cpu_supports does not know F16C.
  std::array<unsigned, 4> words{};
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && (words[2] & bit_F16C) != 0) {
    if (limit != "avx2" && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      return {"avx512", kAvx512Kernels};
    }
    return {"avx2", kAvx2Kernels};
  }
#endif
  return {"baseline", kThisBuild};
}

const VectorLevel& level() {
  static const VectorLevel detected = detect_level();
  return detected;
}

template <class T>
struct Complex {
  T real;
  T imaginary;

  Complex operator*(Complex other) const {
    return {real * other.real - imaginary * other.imaginary,
            real * other.imaginary + imaginary * other.real};
  }
};

template <class Part>
struct ComplexOf {
  using Stored = Complex<typename Part::Stored>;
  using Wide = Complex<typename Part::Wide>;
  static Wide widen(Stored value) {
    return {Part::widen(value.real), Part::widen(value.imaginary)};
  }
  static Stored narrow(Wide value) {
    return {Part::narrow(value.real), Part::narrow(value.imaginary)};
  }
};

// Any nonzero byte is true.
struct Bool {
  using Stored = uint8_t;
  using Wide = uint8_t;
  static uint8_t widen(uint8_t value) { return value != 0 ? 1 : 0; }
  static uint8_t narrow(uint8_t value) { return value; }
};

template <class T>
ReduceKernel integer_kernel(DdpReduceOp op) {
  // Unsigned arithmetic wraps, and gives signed types the same bits.
  using Unsigned = std::make_unsigned_t<T>;
  using Wrapping = Plain<Unsigned, std::conditional_t<sizeof(T) < 4, uint32_t, Unsigned>>;
  __extension__ using Exact = Plain<T, std::conditional_t<sizeof(T) < 8, int64_t, __int128>>;
  switch (op) {
    case DDP_SUM:
      return reduce<Wrapping, DDP_SUM>;
    case DDP_AVG:
      return reduce<Exact, DDP_AVG>;
    case DDP_PRODUCT:
      return reduce<Wrapping, DDP_PRODUCT>;
    case DDP_MIN:
      return reduce<Plain<T>, DDP_MIN>;
    case DDP_MAX:
      return reduce<Plain<T>, DDP_MAX>;
    case DDP_BAND:
      return reduce<Plain<uint8_t>, DDP_BAND>;
    case DDP_BOR:
      return reduce<Plain<uint8_t>, DDP_BOR>;
    case DDP_BXOR:
      return reduce<Plain<uint8_t>, DDP_BXOR>;
    case DDP_PREMUL_SUM:
      return reduce<Wrapping, DDP_PREMUL_SUM>;
  }
  return nullptr;
}

ReduceKernel bool_kernel(DdpReduceOp op) {
  switch (op) {
    case DDP_SUM:
    case DDP_MAX:
    case DDP_BOR:
      return reduce<Bool, DDP_BOR>;
    case DDP_PRODUCT:
    case DDP_MIN:
    case DDP_BAND:
      return reduce<Bool, DDP_BAND>;
    case DDP_BXOR:
      return reduce<Bool, DDP_BXOR>;
    case DDP_AVG:
    case DDP_PREMUL_SUM:
      break;
  }
  return nullptr;
}

template <class Part>
ReduceKernel complex_kernel(Dtype dtype, DdpReduceOp op) {
  if (op == DDP_PRODUCT) return reduce<ComplexOf<Part>, DDP_PRODUCT>;
  if (op == DDP_MIN || op == DDP_MAX) return nullptr;
  return level().kernels.find_float_kernel(real_part(dtype), op);
}

}  // namespace

ReduceKernel find_kernel(Dtype dtype, DdpReduceOp op) {
  switch (dtype) {
    case DDP_INT8:
      return integer_kernel<int8_t>(op);
    case DDP_INT16:
      return integer_kernel<int16_t>(op);
    case DDP_INT32:
      return integer_kernel<int32_t>(op);
    case DDP_INT64:
      return integer_kernel<int64_t>(op);
    case DDP_UINT8:
      return integer_kernel<uint8_t>(op);
    case DDP_UINT16:
      return integer_kernel<uint16_t>(op);
    case DDP_UINT32:
      return integer_kernel<uint32_t>(op);
    case DDP_UINT64:
      return integer_kernel<uint64_t>(op);
    case DDP_BOOL:
      return bool_kernel(op);
    case DDP_COMPLEX32:
      return complex_kernel<Float16>(dtype, op);
    case DDP_COMPLEX64:
      return complex_kernel<Plain<float>>(dtype, op);
    case DDP_COMPLEX128:
      return complex_kernel<Plain<double>>(dtype, op);
    default:
      return level().kernels.find_float_kernel(dtype, op);
  }
}

PairKernel find_pair_kernel(const Reduction& reduction) {
  const bool averages = reduction.op == DDP_AVG && reduction.divisor == 2;
  if (reduction.op != DDP_SUM && !averages) return nullptr;
  return level().kernels.find_float_pair_kernel(reduction.dtype, averages);
}

const VectorKernels& vector_kernels() { return level().kernels; }

CopyKernel find_copy_kernel(bool past_cache) {
  return past_cache ? level().kernels.stream : level().kernels.copy;
}

SwapKernel find_swap_kernel(bool past_cache) {
  return past_cache ? level().kernels.swap_and_stream : level().kernels.swap;
}

const char* vector_level() { return level().name; }

}  // namespace ddpffi
