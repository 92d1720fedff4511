// The loops that quantize float32. As in kernel_loops.h, everything here has internal linkage.
//
// A value is its code times its block's scale. A negative scale marks a block that has a NaN or an
// infinity. There the lowest code is NaN, and the two outermost of the others are the infinities.
#pragma once

#include <cfloat>
#include <cstring>

#include "tensor/kernel_types.h"

namespace ddpffi {
namespace {

template <int kBits>
struct Quantizer {
  static constexpr size_t kCount = kQuantizedBlock;
  static constexpr size_t kSize = quantized_size(kCount, kBits);
  static constexpr int32_t kTop = (1 << (kBits - 1)) - 1;
  static constexpr int32_t kInfinityBits = 0x7f800000;
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array's functions have external linkage
  using Floats = float[kCount];
  using Codes = int32_t[kCount];
  // NOLINTEND(modernize-avoid-c-arrays)

  // These bits are ordered as the magnitudes are, with NaN last.
  static int32_t magnitude_bits(float value) {
    return __builtin_bit_cast(int32_t, value) & INT32_MAX;
  }

  // A byte of 4-bit codes holds one from each half of the block.
  static void pack(std::byte* to, float scale, const Codes& codes) {
    std::memcpy(to, &scale, sizeof scale);
    for (size_t i = 0; i < kSize - sizeof scale; ++i) {
      const int32_t bits =
          kBits == 8 ? codes[i] : (codes[i] & 15) | codes[(i + kCount / 2) % kCount] << 4;
      to[sizeof scale + i] = static_cast<std::byte>(bits);
    }
  }

  static float unpack(Codes& codes, const std::byte* from) {
    float scale = 0;
    std::memcpy(&scale, from, sizeof scale);
    for (size_t i = 0; i < kSize - sizeof scale; ++i) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): the codes are signed
      const int32_t bits = static_cast<int8_t>(from[sizeof scale + i]);
      codes[i] = kBits == 8 ? bits : ((bits & 15) ^ 8) - 8;
      if constexpr (kBits == 4) codes[i + kCount / 2] = bits >> 4;
    }
    return scale;
  }

  // Replaces finite values with their errors, and returns the scale.
  static float round(Codes& codes, Floats& values, int32_t top) {
    int32_t largest = 0;
    for (const float value : values) {
      largest = magnitude_bits(value) > largest ? magnitude_bits(value) : largest;
    }
    // The factor keeps the product of the scale and the top code from overflowing.
    float scale = __builtin_bit_cast(float, largest) / static_cast<float>(top) * (1 - FLT_EPSILON);
    scale = scale < FLT_MIN ? FLT_MIN : scale;
    const float inverse = 1 / scale;
    for (size_t i = 0; i < kCount; ++i) {
      const float exact = values[i] * inverse;
      codes[i] = static_cast<int32_t>(exact + __builtin_copysignf(0.5F, exact));
      values[i] -= static_cast<float>(codes[i]) * scale;
    }
    return scale;
  }

  [[gnu::cold]] static void encode_not_finite(std::byte* to, Floats& values) {
    Codes marks;
    for (size_t i = 0; i < kCount; ++i) {
      const int32_t bits = magnitude_bits(values[i]);
      marks[i] = bits < kInfinityBits   ? 0
                 : bits > kInfinityBits ? -kTop - 1
                 : values[i] > 0        ? kTop
                                        : -kTop;
      if (marks[i] != 0) values[i] = 0;
    }
    Codes codes;
    const float scale = round(codes, values, kTop - 1);
    for (size_t i = 0; i < kCount; ++i) codes[i] += marks[i];
    pack(to, -scale, codes);
  }

  // Replaces the values with their errors.
  static void encode_block(std::byte* to, Floats& values) {
    int32_t not_finite = 0;
    for (const float value : values) not_finite |= magnitude_bits(value) >= kInfinityBits ? 1 : 0;
    if (not_finite != 0) return encode_not_finite(to, values);
    Codes codes;
    const float scale = round(codes, values, kTop);
    pack(to, scale, codes);
  }

  // Returns whether all values are finite.
  static bool decode_block(Floats& values, const std::byte* from) {
    Codes codes;
    const float scale = unpack(codes, from);
    for (size_t i = 0; i < kCount; ++i) {
      values[i] = static_cast<float>(codes[i]) * __builtin_fabsf(scale);
    }
    if (scale > 0) return true;
    for (size_t i = 0; i < kCount; ++i) {
      if (codes[i] == kTop || codes[i] == -kTop) values[i] *= __builtin_inff();
      if (codes[i] < -kTop) values[i] = __builtin_nanf("");
    }
    return false;
  }

  // Calls `visit` with each block's number and its count of values, which for all but the last is
  // a constant that the compiler can unroll by.
  template <class Visit>
  static void for_blocks(size_t count, const Visit& visit) {
    for (size_t block = 0; block < count / kCount; ++block) {
      visit(block, std::integral_constant<size_t, kCount>());
    }
    if (count % kCount != 0) visit(count / kCount, count % kCount);
  }

  static void encode(std::byte* to, std::span<const float> values, const float* last_errors,
                     float* errors) {
    for_blocks(values.size(), [&, from = values.data()](size_t block, auto count) {
      const size_t start = block * kCount;
      Floats sums;
      for (size_t i = 0; i < count; ++i) sums[i] = from[start + i] + last_errors[start + i];
      for (size_t i = count; i < kCount; ++i) sums[i] = 0;
      encode_block(to + block * kSize, sums);
      std::memcpy(errors + start, sums, count * sizeof(float));
    });
  }

  static void add(std::span<float> sums, const std::byte* from) {
    for_blocks(sums.size(), [&, to = sums.data()](size_t block, auto count) {
      Floats values;
      decode_block(values, from + block * kSize);
      for (size_t i = 0; i < count; ++i) to[block * kCount + i] += values[i];
    });
  }

  static bool decode(std::span<float> results, const std::byte* from, float divisor) {
    bool is_finite = true;
    for_blocks(results.size(), [&, to = results.data()](size_t block, auto count) {
      Floats values;
      if (!decode_block(values, from + block * kSize)) is_finite = false;
      for (size_t i = 0; i < count; ++i) to[block * kCount + i] = values[i] / divisor;
    });
    return is_finite;
  }

  static constexpr QuantizeKernels kKernels{encode, add, decode};
};

}  // namespace
}  // namespace ddpffi
