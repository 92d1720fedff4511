// Element types, numbered as DdpDtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ddpffi {

using Dtype = int32_t;

#ifdef __aarch64__
using StoredFloat16 = __fp16;
#else
using StoredFloat16 = _Float16;
#endif

// DLPack's DLDataTypeCode, as far as reductions care.
enum class DtypeClass : uint8_t {
  kInt = 0,
  kUnsigned = 1,
  kFloat = 2,
  kOpaque = 3,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6
};

constexpr DtypeClass dtype_class(Dtype dtype) { return static_cast<DtypeClass>(dtype & 0xff); }
constexpr bool is_tagged_byte(Dtype dtype) { return (dtype & 0xff) == 0xff; }
constexpr size_t dtype_bits(Dtype dtype) {
  if (is_tagged_byte(dtype)) return 8;
  const auto number = static_cast<size_t>(dtype);
  return ((number >> 8) & 0xff) * ((number >> 16) & 0xff);
}
constexpr size_t dtype_size(Dtype dtype) { return dtype_bits(dtype) / 8; }
constexpr bool is_integer(Dtype dtype) { return dtype_class(dtype) <= DtypeClass::kUnsigned; }
constexpr bool is_complex(Dtype dtype) { return dtype_class(dtype) == DtypeClass::kComplex; }
// The type of a complex number's two parts, or else the type itself.
constexpr Dtype real_part(Dtype dtype) {
  return is_complex(dtype) ? 0x10002 | static_cast<Dtype>(dtype_bits(dtype) / 2 << 8) : dtype;
}

// Refuses a number that is neither a DLPack type of whole bytes nor a tagged byte.
void require_valid_dtype(Dtype dtype);
// "float32"
std::string dtype_name(Dtype dtype);

}  // namespace ddpffi
