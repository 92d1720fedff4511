// Torch's element types as DLPack's, and back.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>

#include "base/error.h"
#include "tensor/dtype.h"

namespace ddpffi {

inline constexpr auto kTorchDtypes = std::to_array<std::pair<c10::ScalarType, Dtype>>({
    {c10::ScalarType::Float, DDP_FLOAT32},
    {c10::ScalarType::BFloat16, DDP_BFLOAT16},
    {c10::ScalarType::Half, DDP_FLOAT16},
    {c10::ScalarType::Double, DDP_FLOAT64},
    {c10::ScalarType::Long, DDP_INT64},
    {c10::ScalarType::Int, DDP_INT32},
    {c10::ScalarType::Short, DDP_INT16},
    {c10::ScalarType::Char, DDP_INT8},
    {c10::ScalarType::Byte, DDP_UINT8},
    {c10::ScalarType::UInt16, DDP_UINT16},
    {c10::ScalarType::UInt32, DDP_UINT32},
    {c10::ScalarType::UInt64, DDP_UINT64},
    {c10::ScalarType::Bool, DDP_BOOL},
    {c10::ScalarType::ComplexHalf, DDP_COMPLEX32},
    {c10::ScalarType::ComplexFloat, DDP_COMPLEX64},
    {c10::ScalarType::ComplexDouble, DDP_COMPLEX128},
    {c10::ScalarType::Float8_e4m3fn, 0x1080a},
    {c10::ScalarType::Float8_e4m3fnuz, 0x1080b},
    {c10::ScalarType::Float8_e5m2, 0x1080c},
    {c10::ScalarType::Float8_e5m2fnuz, 0x1080d},
    {c10::ScalarType::Float8_e8m0fnu, 0x1080e},
    {c10::ScalarType::Float4_e2m1fn_x2, 0x20411},
});

// A type that DLPack lacks is moved as opaque bits.
inline Dtype dtype_of(c10::ScalarType type) {
  for (const auto& [known, dtype] : kTorchDtypes) {
    if (known == type) return dtype;
  }
  return 0x10003 | static_cast<Dtype>(c10::elementSize(type) * 8 << 8);
}

inline c10::ScalarType scalar_type_of(Dtype dtype) {
  for (const auto& [type, known] : kTorchDtypes) {
    if (known == dtype) return type;
  }
  fail(DDP_ERROR_UNSUPPORTED, "torch has no dtype ", dtype_name(dtype));
}

}  // namespace ddpffi
