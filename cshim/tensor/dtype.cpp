#include "tensor/dtype.h"

#include <array>

#include "base/error.h"

namespace ddpffi {
namespace {

// By DLDataTypeCode. The first six are followed by their width.
constexpr std::array kCodeNames = {"int",
                                   "uint",
                                   "float",
                                   "bits",
                                   "bfloat",
                                   "complex",
                                   "bool",
                                   "float8_e3m4",
                                   "float8_e4m3",
                                   "float8_e4m3b11fnuz",
                                   "float8_e4m3fn",
                                   "float8_e4m3fnuz",
                                   "float8_e5m2",
                                   "float8_e5m2fnuz",
                                   "float8_e8m0fnu",
                                   "float6_e2m3fn",
                                   "float6_e3m2fn",
                                   "float4_e2m1fn"};

}  // namespace

void require_valid_dtype(Dtype dtype) {
  if (dtype > 0 && is_tagged_byte(dtype)) return;
  const bool known = dtype > 0 && dtype >> 24 == 0 && (dtype & 0xff) < std::ssize(kCodeNames);
  require(known && dtype_bits(dtype) > 0 && dtype_bits(dtype) % 8 == 0, "unknown dtype ", dtype,
          ": use a DdpDtype constant");
}

std::string dtype_name(Dtype dtype) {
  if (is_tagged_byte(dtype)) return concat("bytes_of_type_", dtype >> 8);
  std::string name = kCodeNames.at(dtype & 0xff);
  if (dtype_class(dtype) < DtypeClass::kBool) name += concat((dtype >> 8) & 0xff);
  if (const int lanes = (dtype >> 16) & 0xff; lanes != 1) name += concat("_x", lanes);
  return name;
}

}  // namespace ddpffi
