#include "tensor/layout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>

#include "tensor/axes.h"

namespace ddpffi {
namespace {

// A dimension of a copy, with its strides in bytes.
struct CopyAxis {
  int64_t extent;
  int64_t to;
  int64_t from;
};

template <class Size>
void copy_strided(std::byte* to, const std::byte* from, CopyAxis outer, CopyAxis inner, Size size) {
  for (int64_t row = 0; row < outer.extent; ++row, to += outer.to, from += outer.from) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < inner.extent; ++i) {
      std::memcpy(to + i * inner.to, from + i * inner.from, size);
    }
  }
}

// Vectors of elements of 1, 2, 4 and 8 bytes.
using Vectors =
    std::tuple<uint8_t __attribute__((vector_size(16))), uint16_t __attribute__((vector_size(16))),
               uint32_t __attribute__((vector_size(16))),
               uint64_t __attribute__((vector_size(16)))>;

// Copies a square of elements of `kSize` bytes, whose rows become its columns.
template <size_t kSize>
struct Square {
  static constexpr int64_t kSide = 16 / kSize;
  using Row = std::tuple_element_t<std::countr_zero(kSize), Vectors>;

  template <int64_t kStart, size_t... kIndex>
  static Row interleave(Row a, Row b, std::index_sequence<kIndex...> /*lanes*/) {
    return Row{(kIndex % 2 == 0 ? a : b)[kStart + kIndex / 2]...};
  }

  static void transpose(std::byte* to, int64_t to_stride, const std::byte* from,
                        int64_t from_stride) {
    std::array<Row, kSide> rows;  // Filled just below.
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
#pragma GCC unroll 4
    for (int64_t pass = 1; pass < kSide; pass *= 2) {
      const std::array<Row, kSide> last = rows;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSide / 2; ++i) {
        constexpr std::make_index_sequence<kSide> kLanes;
        rows[2 * i] = interleave<0>(last[i], last[i + kSide / 2], kLanes);
        rows[2 * i + 1] = interleave<kSide / 2>(last[i], last[i + kSide / 2], kLanes);
      }
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
  }
};

// `inner` is the axis along which `to` has the smaller steps.
template <class Size>
void copy_tile(std::byte* to, const std::byte* from, CopyAxis outer, CopyAxis inner, Size size) {
  if constexpr (!std::is_integral_v<Size>) {
    constexpr int64_t kSide = Square<Size::value>::kSide;
    if (inner.to == size && outer.from == size && outer.extent >= kSide) {
      const int64_t columns = inner.extent / kSide * kSide;
      for (; outer.extent >= kSide; outer.extent -= kSide) {
        for (int64_t i = 0; i < columns; i += kSide) {
          Square<Size::value>::transpose(to + i * size, outer.to, from + i * inner.from,
                                         inner.from);
        }
        copy_strided(to + columns * size, from + columns * inner.from,
                     {kSide, outer.to, outer.from}, {inner.extent - columns, inner.to, inner.from},
                     size);
        to += kSide * outer.to;
        from += kSide * outer.from;
      }
    }
  }
  // A short inner loop would be mostly overhead.
  if (inner.extent < 8 && outer.extent > inner.extent) std::swap(outer, inner);
  copy_strided(to, from, outer, inner, size);
}

// In tiles, so that both sides use all of each cache line while they have it.
template <class Size>
void copy_plane(std::byte* to, const std::byte* from, CopyAxis outer, CopyAxis inner, Size size) {
  constexpr int64_t kTileSide = 64;
  const int64_t width = std::abs(outer.from) < std::abs(inner.from) ? kTileSide : inner.extent;
  for (int64_t row = 0; row < outer.extent; row += kTileSide) {
    for (int64_t column = 0; column < inner.extent; column += width) {
      copy_tile(to + row * outer.to + column * inner.to,
                from + row * outer.from + column * inner.from,
                {std::min(kTileSide, outer.extent - row), outer.to, outer.from},
                {std::min(width, inner.extent - column), inner.to, inner.from}, size);
    }
  }
}

// Copies between a tensor and its dense form, a plane at a time. The plane's axes are the dense
// form's innermost one, and of the others the one along which the tensor has the smallest steps.
void copy_layout(const Tensor& tensor, std::byte* dense, bool is_packing) {
  if (tensor.count == 0) return;
  Axes axes = axes_of(tensor);
  auto size = static_cast<int64_t>(dtype_size(tensor.dtype));
  // A run of adjacent elements counts as one large element.
  if (axes.back().stride == size) {
    size *= axes.back().extent;
    axes.pop_back();
  }
  SmallVector<CopyAxis, 5> walk;
  int64_t dense_stride = size;
  for (size_t index = axes.size(); index-- > 0; dense_stride *= axes[index].extent) {
    const auto [extent, stride] = axes[index];
    walk.push_back(is_packing ? CopyAxis{extent, dense_stride, stride}
                              : CopyAxis{extent, stride, dense_stride});
  }
  while (walk.size() < 2) walk.push_back({1, INT32_MAX, INT32_MAX});
  std::iter_swap(walk.begin() + 1,
                 std::ranges::min_element(walk.begin() + 1, walk.end(), {}, [&](auto axis) {
                   return std::abs(is_packing ? axis.from : axis.to);
                 }));
  if (walk[1].extent > 1 && std::abs(walk[1].to) < std::abs(walk[0].to))
    std::swap(walk[0], walk[1]);

  const auto copy = [&](const auto& self, std::byte* to, const std::byte* from,
                        size_t depth) -> void {
    if (depth > 2) {
      const CopyAxis axis = walk[depth - 1];
      for (int64_t i = 0; i < axis.extent; ++i) {
        self(self, to + i * axis.to, from + i * axis.from, depth - 1);
      }
      return;
    }
    const auto copy_as = [&](auto known_size) {
      copy_plane(to, from, walk[1], walk[0], known_size);
    };
    size == 4   ? copy_as(std::integral_constant<int64_t, 4>())
    : size == 2 ? copy_as(std::integral_constant<int64_t, 2>())
    : size == 8 ? copy_as(std::integral_constant<int64_t, 8>())
    : size == 1 ? copy_as(std::integral_constant<int64_t, 1>())
                : copy_as(size);
  };
  copy(copy, is_packing ? dense : tensor.data, is_packing ? tensor.data : dense, walk.size());
}

// Little-endian, like every platform that torch's wheels are built for.
void negate(std::byte* number, size_t size, bool integer) {
  if (!integer) {
    number[size - 1] ^= std::byte{0x80};
    return;
  }
  uint64_t value = 0;
  std::memcpy(&value, number, size);
  value = 0 - value;
  std::memcpy(number, &value, size);
}

// Turns stored elements into a lazy view's values, or back.
void apply_signs(const Tensor& tensor, std::byte* first, Axis row) {
  const bool complex = is_complex(tensor.dtype);
  const size_t part = dtype_size(tensor.dtype) / (complex ? 2 : 1);
  for (int64_t i = 0; i < row.extent; ++i) {
    std::byte* element = first + i * row.stride;
    if (tensor.negated) negate(element, part, is_integer(tensor.dtype));
    if (complex && tensor.negated != tensor.conjugated) negate(element + part, part, false);
  }
}

// Whether a kernel can read the elements where they are.
bool holds_its_values(const Tensor& tensor) {
  const size_t alignment = dtype_size(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  return !tensor.conjugated && !tensor.negated &&
         (reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1)) == 0;
}

}  // namespace

void pack(const Tensor& tensor, std::byte* dense) {
  if (is_dense(tensor)) return copy_bytes({dense, tensor.size_in_bytes()}, tensor.data);
  copy_layout(tensor, dense, true);
  if (!tensor.negated && !tensor.conjugated) return;
  apply_signs(tensor, dense, {tensor.count, static_cast<int64_t>(dtype_size(tensor.dtype))});
}

void unpack(const Tensor& tensor, const std::byte* dense) {
  if (is_dense(tensor)) return copy_bytes({tensor.data, tensor.size_in_bytes()}, dense);
  copy_layout(tensor, const_cast<std::byte*>(dense), false);
  if (!tensor.negated && !tensor.conjugated) return;
  for_each_row(tensor, [&](std::byte* first, Axis row) { apply_signs(tensor, first, row); });
}

bool is_dense(const Tensor& tensor) { return tensor.strides.empty() && holds_its_values(tensor); }

bool is_permuted(const Tensor& tensor) {
  Axes axes = axes_of(tensor);
  std::ranges::sort(axes, {}, &Axis::stride);
  auto span = static_cast<int64_t>(dtype_size(tensor.dtype));
  for (const Axis& axis : axes) {
    if (axis.stride != span) return false;
    span *= axis.extent;
  }
  return holds_its_values(tensor);
}

Dense::Dense(const Tensor& tensor, Start start) : tensor_(&tensor) {
  if (start != kCopyOfValues && is_dense(tensor)) return;
  copy_ = Scratch(tensor.size_in_bytes());
  if (start != kAnything) pack(tensor, copy_.bytes().data());
}

}  // namespace ddpffi
