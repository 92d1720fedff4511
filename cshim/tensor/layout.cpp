#include "tensor/layout.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace ddpffi {
namespace {

struct Axis {
  int64_t extent;
  // In bytes.
  int64_t stride;
};
using Axes = SmallVector<Axis, 5>;

// Outermost first, with neighbours merged where they form one run. Never empty.
Axes axes_of(const Tensor& tensor) {
  const auto element = static_cast<int64_t>(dtype_size(tensor.dtype));
  if (tensor.strides.empty() || tensor.count <= 1) return {{tensor.count, element}};
  Axes axes;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] == 1) continue;
    const Axis axis{tensor.shape[i], tensor.strides[i] * element};
    if (!axes.empty() && axes.back().stride == axis.extent * axis.stride) {
      axes.back() = {axes.back().extent * axis.extent, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Calls `visit(first element, innermost axis)` for each row, in row-major order.
template <class Visit>
void for_each_row(const Tensor& tensor, const Visit& visit) {
  if (tensor.count == 0) return;
  Axes outer = axes_of(tensor);
  const Axis row = outer.back();
  outer.pop_back();
  Extents index(outer.size(), 0);
  std::byte* start = tensor.data;
  for (int64_t rows = tensor.count / row.extent; rows > 0; --rows) {
    visit(start, row);
    for (size_t axis = outer.size(); axis-- > 0;) {
      if (++index[axis] < outer[axis].extent) {
        start += outer[axis].stride;
        break;
      }
      index[axis] = 0;
      start -= (outer[axis].extent - 1) * outer[axis].stride;
    }
  }
}

void copy_row(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
              int64_t count, size_t size) {
  const auto copy = [=](auto known_size) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(to + i * to_stride, from + i * from_stride, known_size);
  };
  if (to_stride == from_stride) {
    std::memcpy(to, from, count * size);
  } else if (size == 4) {
    copy(std::integral_constant<size_t, 4>());
  } else if (size == 2) {
    copy(std::integral_constant<size_t, 2>());
  } else if (size == 8) {
    copy(std::integral_constant<size_t, 8>());
  } else {
    copy(size);
  }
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
  if (!tensor.negated && !tensor.conjugated) return;
  const bool complex = is_complex(tensor.dtype);
  const size_t part = dtype_size(tensor.dtype) / (complex ? 2 : 1);
  for (int64_t i = 0; i < row.extent; ++i) {
    std::byte* element = first + i * row.stride;
    if (tensor.negated) negate(element, part, is_integer(tensor.dtype));
    if (complex && tensor.negated != tensor.conjugated) negate(element + part, part, false);
  }
}

// Addresses from `first` up to, but not including, `second`.
using Range = std::pair<const std::byte*, const std::byte*>;

Range range_of(const Tensor& tensor) {
  Range range{tensor.data, tensor.data + dtype_size(tensor.dtype)};
  for (const Axis& axis : axes_of(tensor)) {
    (axis.stride < 0 ? range.first : range.second) += (axis.extent - 1) * axis.stride;
  }
  return range;
}

bool any_overlap(std::vector<Range>& ranges) {
  std::ranges::sort(ranges);
  return std::ranges::adjacent_find(ranges, [](const Range& a, const Range& b) {
           return a.second > b.first;
         }) != ranges.end();
}

// True of slices, permutations and flips: each axis steps over all that the smaller ones span.
bool axes_nest(const Tensor& tensor) {
  Axes axes = axes_of(tensor);
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  auto span = static_cast<int64_t>(dtype_size(tensor.dtype));
  for (const Axis& axis : axes) {
    if (std::abs(axis.stride) < span) return false;
    span += (axis.extent - 1) * std::abs(axis.stride);
  }
  return true;
}

}  // namespace

void pack(const Tensor& tensor, std::byte* dense) {
  const size_t size = dtype_size(tensor.dtype);
  const auto step = static_cast<int64_t>(size);
  for_each_row(tensor, [&](const std::byte* first, Axis row) {
    copy_row(dense, step, first, row.stride, row.extent, size);
    apply_signs(tensor, dense, {row.extent, step});
    dense += row.extent * step;
  });
}

void unpack(const Tensor& tensor, const std::byte* dense) {
  const size_t size = dtype_size(tensor.dtype);
  const auto step = static_cast<int64_t>(size);
  for_each_row(tensor, [&](std::byte* first, Axis row) {
    copy_row(first, row.stride, dense, step, row.extent, size);
    apply_signs(tensor, first, row);
    dense += row.extent * step;
  });
}

bool is_dense(const Tensor& tensor) {
  const size_t alignment = dtype_size(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  return tensor.strides.empty() && !tensor.conjugated && !tensor.negated &&
         (reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1)) == 0;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.count == 0 || b.count == 0) return false;
  const Range first = range_of(a);
  const Range second = range_of(b);
  return first.first < second.second && second.first < first.second;
}

bool elements_overlap(std::span<const Tensor> tensors) {
  if (tensors.size() == 1 && tensors[0].strides.empty()) return false;
  std::vector<Range> ranges;
  bool all_nest = true;
  for (const Tensor& tensor : tensors) {
    if (tensor.count == 0 || tensor.data == nullptr) continue;
    ranges.push_back(range_of(tensor));
    // Elements that need more bytes than they span must overlap, as an expanded tensor's do.
    const auto extent = static_cast<size_t>(ranges.back().second - ranges.back().first);
    if (tensor.size_in_bytes() > extent) return true;
    all_nest = all_nest && axes_nest(tensor);
  }
  if (all_nest && !any_overlap(ranges)) return false;

  // Interleaved, as the columns of one matrix are: only the elements themselves can tell.
  ranges.clear();
  for (const Tensor& tensor : tensors) {
    if (tensor.data == nullptr) continue;
    const auto size = static_cast<int64_t>(dtype_size(tensor.dtype));
    for_each_row(tensor, [&](const std::byte* first, Axis row) {
      const int64_t run = row.stride == size ? row.extent : 1;
      for (int64_t i = 0; i < row.extent; i += run) {
        ranges.emplace_back(first + i * row.stride, first + i * row.stride + run * size);
      }
    });
  }
  return any_overlap(ranges);
}

Dense::Dense(const Tensor& tensor, Start start) : tensor_(&tensor) {
  if (start != kCopyOfValues && is_dense(tensor)) return;
  copy_ = Scratch(tensor.size_in_bytes());
  if (start != kAnything) pack(tensor, copy_.bytes().data());
}

}  // namespace ddpffi
