// Single floats of the four common types, at any alignment.
#pragma once

#include <bit>
#include <cstring>

#include "ddpffi.h"
#include "tensor/dtype.h"

namespace ddpffi {

constexpr bool is_common_float(Dtype dtype) {
  return dtype == DDP_FLOAT16 || dtype == DDP_BFLOAT16 || dtype == DDP_FLOAT32 ||
         dtype == DDP_FLOAT64;
}

inline double load_float(const std::byte* address, Dtype dtype) {
  const auto load = [&](auto value) {
    std::memcpy(&value, address, sizeof value);
    return value;
  };
  if (dtype == DDP_FLOAT32) return load(float{});
  if (dtype == DDP_FLOAT64) return load(double{});
  if (dtype == DDP_FLOAT16) return static_cast<float>(load(StoredFloat16{}));
  return std::bit_cast<float>(uint32_t{load(uint16_t{})} << 16);
}

}  // namespace ddpffi
