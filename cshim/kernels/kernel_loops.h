// The kernels' loops, written for the compiler to vectorise. Each file that includes this is built
// for one instruction set, so everything here has internal linkage: a shared copy could be one that
// the processor cannot run.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/kernels.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace ddpffi {
namespace {  // NOLINT(*-anonymous-namespace-in-header,cert-dcl59-cpp): see above

// Elements at a time, so that the accumulators stay in the first cache.
constexpr size_t kBlock = 512;

// A format says how elements are stored, and in what wider type they are combined.
template <class StoredType, class WideType = StoredType>
struct Plain {
  using Stored = StoredType;
  using Wide = WideType;
  static Wide widen(Stored value) { return static_cast<Wide>(value); }
  static Stored narrow(Wide value) { return static_cast<Stored>(value); }
};

struct Bfloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static float widen(uint16_t value) { return __builtin_bit_cast(float, uint32_t{value} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    const uint32_t nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    return static_cast<uint16_t>((value != value ? 0x7fc00000 : nearest_even) >> 16);
  }
};

struct Float16 {
#ifdef __aarch64__
  using Stored = __fp16;
#else
  using Stored = _Float16;
#endif
  using Wide = float;
  static float widen(Stored value) { return static_cast<float>(value); }
  static Stored narrow(float value) { return static_cast<Stored>(value); }
};

template <class Format>
void widen_block(typename Format::Wide* __restrict wide, const typename Format::Stored* stored,
                 size_t count) {
  size_t i = 0;
#ifdef __F16C__
  // GCC converts halves one at a time.
  if constexpr (std::is_same_v<Format, Float16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(stored + i));
      _mm256_storeu_ps(wide + i, _mm256_cvtph_ps(halves));
    }
  }
#endif
  for (; i < count; ++i) wide[i] = Format::widen(stored[i]);
}

template <class Format>
void narrow_block(typename Format::Stored* __restrict stored, const typename Format::Wide* wide,
                  size_t count) {
  size_t i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<Format, Float16>) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(stored + i), halves);
    }
  }
#endif
  for (; i < count; ++i) stored[i] = Format::narrow(wide[i]);
}

template <DdpReduceOp kOp, class T>
T combine(T a, T b) {
  if constexpr (kOp == DDP_PRODUCT) {
    return a * b;
  } else if constexpr (kOp == DDP_MIN) {
    return a < b || a != a ? a : b;
  } else if constexpr (kOp == DDP_MAX) {
    return a > b || a != a ? a : b;
  } else if constexpr (kOp == DDP_BAND) {
    return a & b;
  } else if constexpr (kOp == DDP_BOR) {
    return a | b;
  } else if constexpr (kOp == DDP_BXOR) {
    return a ^ b;
  } else {
    return a + b;
  }
}

template <class Wide>
Wide widen_factor(double factor) {
  if constexpr (std::is_integral_v<Wide>) {
    return static_cast<Wide>(static_cast<int64_t>(factor));
  } else {
    return static_cast<Wide>(factor);
  }
}

// Two sources need no accumulators: one pass reads both and writes the result.
template <class Format, DdpReduceOp kOp>
void reduce_pair(typename Format::Stored* output, const typename Format::Stored* first,
                 const typename Format::Stored* second, size_t count, typename Format::Wide scale) {
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    const auto value = combine<kOp>(Format::widen(first[i]), Format::widen(second[i]));
    if constexpr (kOp == DDP_AVG) {
      output[i] = Format::narrow(value * scale);
    } else {
      output[i] = Format::narrow(value);
    }
  }
}

template <class Format, DdpReduceOp kOp>
void reduce_block(typename Format::Stored* output, std::span<const std::byte* const> sources,
                  size_t start, size_t count, const Reduction& reduction) {
  using Wide = typename Format::Wide;
  constexpr bool kConvertsInBlocks = std::is_same_v<Format, Float16>;
  alignas(64) Wide total[kBlock];                              // NOLINT(*-avoid-c-arrays)
  alignas(64) Wide converted[kConvertsInBlocks ? kBlock : 1];  // NOLINT(*-avoid-c-arrays)
  for (size_t source = 0; source < sources.size(); ++source) {
    const auto* stored = reinterpret_cast<const typename Format::Stored*>(sources[source]) + start;
    if constexpr (kConvertsInBlocks) widen_block<Format>(converted, stored, count);
    const auto value = [&](size_t i) -> Wide {
      const Wide wide = kConvertsInBlocks ? converted[i] : Format::widen(stored[i]);
      if constexpr (kOp == DDP_PREMUL_SUM) {
        return wide * widen_factor<Wide>(reduction.factors[source]);
      } else {
        return wide;
      }
    };
    if (source == 0) {
      for (size_t i = 0; i < count; ++i) total[i] = value(i);
    } else {
      for (size_t i = 0; i < count; ++i) total[i] = combine<kOp>(total[i], value(i));
    }
  }
  if constexpr (kOp == DDP_AVG) {
    const auto divisor = static_cast<Wide>(reduction.divisor);
    for (size_t i = 0; i < count; ++i) total[i] /= divisor;
  }
  narrow_block<Format>(output + start, total, count);
}

template <class Format, DdpReduceOp kOp>
void reduce(std::byte* output, std::span<const std::byte* const> sources, size_t bytes,
            const Reduction& reduction) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  const size_t count = bytes / sizeof(Stored);
  auto* stored = reinterpret_cast<Stored*>(output);
  if constexpr (std::is_floating_point_v<Wide> && !std::is_same_v<Format, Float16> &&
                kOp != DDP_PREMUL_SUM) {
    // Halving by multiplication is exact.
    if (sources.size() == 2 && (kOp != DDP_AVG || reduction.divisor == 2)) {
      reduce_pair<Format, kOp>(stored, reinterpret_cast<const Stored*>(sources[0]),
                               reinterpret_cast<const Stored*>(sources[1]), count, Wide{0.5});
      return;
    }
  }
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t left = count - start;
    reduce_block<Format, kOp>(stored, sources, start, left < kBlock ? left : kBlock, reduction);
  }
}

template <class Format>
ReduceKernel float_kernel(DdpReduceOp op) {
  switch (op) {
    case DDP_SUM:
      return reduce<Format, DDP_SUM>;
    case DDP_AVG:
      return reduce<Format, DDP_AVG>;
    case DDP_PRODUCT:
      return reduce<Format, DDP_PRODUCT>;
    case DDP_MIN:
      return reduce<Format, DDP_MIN>;
    case DDP_MAX:
      return reduce<Format, DDP_MAX>;
    case DDP_PREMUL_SUM:
      return reduce<Format, DDP_PREMUL_SUM>;
    default:
      return nullptr;
  }
}

inline ReduceKernel find_float_kernel(Dtype dtype, DdpReduceOp op) {
  switch (dtype) {
    case DDP_FLOAT32:
      return float_kernel<Plain<float>>(op);
    case DDP_FLOAT64:
      return float_kernel<Plain<double>>(op);
    case DDP_FLOAT16:
      return float_kernel<Float16>(op);
    case DDP_BFLOAT16:
      return float_kernel<Bfloat16>(op);
    default:
      return nullptr;
  }
}

}  // namespace
}  // namespace ddpffi
