// The kernels' loops, written for the compiler to vectorise. Each file that includes this is built
// for one instruction set, so everything here has internal linkage: a shared copy could be one that
// the processor cannot run.
#pragma once

#include <cstring>
#include <type_traits>

#include "tensor/kernel_types.h"
#include "tensor/quantize_loops.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace ddpffi {
namespace {

// Elements in a block, few enough that the accumulators stay in the L1 cache.
constexpr size_t kBlock = 512;
// Bytes in a run, few enough to stay in registers.
constexpr size_t kRun = 64;

// The processor's own prefetching stops at the end of each page.
void fetch_ahead(const std::byte* now) {
  constexpr uintptr_t kDistance = 4 << 10;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(now) + kDistance));
}

// A staging buffer is read and then refilled, this many bytes at a time, because a store stalls if
// a load is still fetching the same cache line from another core.
constexpr size_t kRefillRun = 4 * kRun;

// The distance is shorter than fetch_ahead's, as few lines can be in transit from another core.
void fetch_from_peer(const std::byte* now) {
  constexpr uintptr_t kDistance = 2 << 10;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(now) + kDistance), 0,
                     2);
}

template <bool kStreams>
void copy_run(std::byte* to, const std::byte* from) {
#if defined(__AVX512F__)
  if constexpr (kStreams) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
#elif defined(__SSE2__)
  if constexpr (kStreams) {
    for (size_t i = 0; i < kRun / sizeof(__m128i); ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
    }
    return;
  }
#endif
  std::memcpy(to, from, kRun);
}

// How many of the first `bytes` at `to` lie before its first whole cache line.
size_t before_line(const std::byte* to, size_t bytes) {
  const size_t to_line = -reinterpret_cast<uintptr_t>(to) % kRun;
  return to_line < bytes ? to_line : bytes;
}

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

using Float16 = Plain<StoredFloat16, float>;

template <class Format>
void widen_block(typename Format::Wide* __restrict wide, const typename Format::Stored* stored,
                 size_t count) {
  size_t i = 0;
#ifdef __F16C__
  // GCC converts halves one at a time.
  if constexpr (std::is_same_v<Format, Float16>) {
#ifdef __AVX512F__
    for (; i + 16 <= count; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(stored + i));
      _mm512_storeu_ps(wide + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
#endif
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
#ifdef __AVX512F__
    for (; i + 16 <= count; i += 16) {
      const __m256i halves =
          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(stored + i), halves);
    }
#endif
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(stored + i), halves);
    }
  }
#endif
  for (; i < count; ++i) stored[i] = Format::narrow(wide[i]);
}

template <class T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(value);
  return false;
}

template <DdpReduceOp kOp, class T>
T combine(T a, T b) {
  if constexpr (kOp == DDP_PRODUCT) {
    return a * b;
  } else if constexpr (kOp == DDP_MIN) {
    return a < b || is_nan(a) ? a : b;
  } else if constexpr (kOp == DDP_MAX) {
    return a > b || is_nan(a) ? a : b;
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
  using Number = std::conditional_t<std::is_integral_v<Wide>, int64_t, double>;
  return static_cast<Wide>(static_cast<Number>(factor));
}

// At most kRun bytes.
template <class Format, DdpReduceOp kOp, bool kCopiesResult>
[[gnu::always_inline]] inline void reduce_run(const PairPass& pass, size_t offset, size_t bytes) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  const size_t count = bytes / sizeof(Stored);
  const auto* first = reinterpret_cast<const Stored*>(pass.first + offset);
  const auto* second = reinterpret_cast<const Stored*>(pass.second + offset);
  const auto finish = [](Wide a, Wide b) {
    // Halving by multiplication is exact.
    return kOp == DDP_AVG ? (a + b) * Wide{0.5} : combine<kOp>(a, b);
  };
  const auto write = [&](const auto& store_at) {
    store_at(pass.output + offset);
    if constexpr (kCopiesResult) store_at(pass.copy_to + offset);
  };
  if constexpr (std::is_same_v<Format, Float16>) {
    alignas(64) Wide wide[2][kRun / sizeof(Stored)];
    widen_block<Format>(wide[0], first, count);
    widen_block<Format>(wide[1], second, count);
    for (size_t i = 0; i < count; ++i) wide[0][i] = finish(wide[0][i], wide[1][i]);
    // Store directly. Copying from a buffer would stall on one wide load of two narrow stores.
    write([&](std::byte* to) {
      narrow_block<Format>(reinterpret_cast<Stored*>(to), wide[0], count);
    });
  } else {
    alignas(64) Stored result[kRun / sizeof(Stored)];
    for (size_t i = 0; i < count; ++i) {
      result[i] = Format::narrow(finish(Format::widen(first[i]), Format::widen(second[i])));
    }
    write([&](std::byte* to) { std::memcpy(to, result, bytes); });
  }
}

// Two sources need no accumulators: one pass reads both and writes the result.
template <class Format, DdpReduceOp kOp, bool kCopiesResult>
void reduce_pair(PairPass pass, size_t bytes, size_t offset = 0) {
  for (; offset + kRun <= bytes; offset += kRun) {
    fetch_ahead(pass.first + offset);
    fetch_ahead(pass.second + offset);
    reduce_run<Format, kOp, kCopiesResult>(pass, offset, kRun);
  }
  if (offset < bytes) reduce_run<Format, kOp, kCopiesResult>(pass, offset, bytes - offset);
}

template <class Format, DdpReduceOp kOp>
void reduce_block(typename Format::Stored* output, std::span<const std::byte* const> sources,
                  size_t start, size_t count, const Reduction& reduction) {
  using Wide = typename Format::Wide;
  constexpr bool kConvertsInBlocks = std::is_same_v<Format, Float16>;
  alignas(64) Wide total[kBlock];
  alignas(64) Wide converted[kConvertsInBlocks ? kBlock : 1];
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
  if constexpr (std::is_floating_point_v<Wide> && kOp != DDP_PREMUL_SUM) {
    if (sources.size() == 2 && (kOp != DDP_AVG || reduction.divisor == 2)) {
      return reduce_pair<Format, kOp, false>({output, sources[0], sources[1]}, bytes);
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
    case DDP_BAND:
    case DDP_BOR:
    case DDP_BXOR:
      break;
  }
  return nullptr;
}

template <class Format, DdpReduceOp kOp, bool kStreams>
void reduce_and_refill(PairPass pass, size_t bytes) {
  const auto finish_rest = [&](size_t offset, size_t end) {
    if (offset == end) return;
    reduce_pair<Format, kOp, false>(pass, end, offset);
    std::memcpy(pass.copy_to + offset, pass.copy_from + offset, end - offset);
  };
  size_t offset = kStreams ? before_line(pass.output, bytes) : 0;
  finish_rest(0, offset);
  for (; offset + kRefillRun <= bytes; offset += kRefillRun) {
    for (size_t run = offset; run < offset + kRefillRun; run += kRun) {
      fetch_from_peer(pass.copy_to + run);
      fetch_ahead(pass.copy_from + run);
      if constexpr (kStreams) {
        fetch_ahead((pass.first == pass.copy_to ? pass.second : pass.first) + run);
        alignas(64) std::byte result[kRun];
        reduce_run<Format, kOp, false>({result, pass.first + run, pass.second + run}, 0, kRun);
        copy_run<true>(pass.output + run, result);
      } else {
        reduce_run<Format, kOp, false>(pass, run, kRun);
      }
    }
    for (size_t run = offset; run < offset + kRefillRun; run += kRun) {
      std::memcpy(pass.copy_to + run, pass.copy_from + run, kRun);
    }
  }
  finish_rest(offset, bytes);
}

template <class Format, DdpReduceOp kOp>
void reduce_pair_and_copy(const PairPass& pass, size_t bytes) {
  if (pass.copy_from == nullptr) return reduce_pair<Format, kOp, true>(pass, bytes);
  // Only whole lines can be streamed, so each must start with an element.
  const bool streams =
      pass.streams_output && before_line(pass.output, kRun) % sizeof(typename Format::Stored) == 0;
  (streams ? reduce_and_refill<Format, kOp, true> : reduce_and_refill<Format, kOp, false>)(pass,
                                                                                           bytes);
}

// Null for a dtype that is no real float.
template <class Choose>
auto for_float_format(Dtype dtype, const Choose& choose) -> decltype(choose(Bfloat16())) {
  switch (dtype) {
    case DDP_FLOAT32:
      return choose(Plain<float>());
    case DDP_FLOAT64:
      return choose(Plain<double>());
    case DDP_FLOAT16:
      return choose(Float16());
    case DDP_BFLOAT16:
      return choose(Bfloat16());
    default:
      return nullptr;
  }
}

inline ReduceKernel find_float_kernel(Dtype dtype, DdpReduceOp op) {
  return for_float_format(dtype, [op]<class Format>(Format) { return float_kernel<Format>(op); });
}

inline PairKernel find_float_pair_kernel(Dtype dtype, bool averages) {
  return for_float_format(dtype, [averages]<class Format>(Format) -> PairKernel {
    return averages ? reduce_pair_and_copy<Format, DDP_AVG> : reduce_pair_and_copy<Format, DDP_SUM>;
  });
}

inline void widen_all(Dtype half, float* to, const std::byte* from, size_t count) {
  if (half == DDP_BFLOAT16) {
    return widen_block<Bfloat16>(to, reinterpret_cast<const Bfloat16::Stored*>(from), count);
  }
  widen_block<Float16>(to, reinterpret_cast<const Float16::Stored*>(from), count);
}

inline void narrow_all(Dtype half, std::byte* to, const float* from, size_t count) {
  if (half == DDP_BFLOAT16) {
    return narrow_block<Bfloat16>(reinterpret_cast<Bfloat16::Stored*>(to), from, count);
  }
  narrow_block<Float16>(reinterpret_cast<Float16::Stored*>(to), from, count);
}

template <bool kStreams>
void copy_ahead(std::byte* to, const std::byte* from, size_t bytes) {
  size_t offset = before_line(to, bytes);
  if (offset > 0) std::memcpy(to, from, offset);
  for (; offset + kRun <= bytes; offset += kRun) {
    fetch_ahead(from + offset);
    if constexpr (!kStreams) fetch_ahead(to + offset);
    copy_run<kStreams>(to + offset, from + offset);
  }
  if (offset < bytes) std::memcpy(to + offset, from + offset, bytes - offset);
}

template <bool kStreams>
void copy_and_refill(std::byte* to, std::byte* staging, const std::byte* from, size_t bytes) {
  const auto swap_rest = [&](size_t offset, size_t end) {
    if (offset == end) return;
    std::memcpy(to + offset, staging + offset, end - offset);
    if (from != nullptr) std::memcpy(staging + offset, from + offset, end - offset);
  };
  size_t offset = before_line(to, bytes);
  swap_rest(0, offset);
  for (; offset + kRefillRun <= bytes; offset += kRefillRun) {
    for (size_t run = offset; run < offset + kRefillRun; run += kRun) {
      fetch_from_peer(staging + run);
      copy_run<kStreams>(to + run, staging + run);
    }
    for (size_t run = offset; run < offset + kRefillRun; run += kRun) {
      if (from == nullptr) {
        staging[run] = {};
      } else {
        fetch_ahead(from + run);
        copy_run<false>(staging + run, from + run);
      }
    }
  }
  swap_rest(offset, bytes);
}

constexpr VectorKernels kThisBuild{find_float_kernel,
                                   find_float_pair_kernel,
                                   widen_all,
                                   narrow_all,
                                   copy_ahead<false>,
                                   copy_ahead<true>,
                                   copy_and_refill<false>,
                                   copy_and_refill<true>,
                                   Quantizer<8>::kKernels,
                                   Quantizer<4>::kKernels};

}  // namespace
}  // namespace ddpffi
