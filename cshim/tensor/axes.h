// The dimensions of a CPU tensor, in the form in which loops walk them.
#pragma once

#include "tensor/tensor.h"

namespace ddpffi {

struct Axis {
  int64_t extent;
  // In bytes.
  int64_t stride;
};
using Axes = SmallVector<Axis, 5>;

// Outermost first, with neighbours merged where they form one run. Never empty.
inline Axes axes_of(const Tensor& tensor) {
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

// Calls `visit` with the offset of each element that `axes` span, in row-major order.
template <class Visit>
void for_each_offset(const Axes& axes, const Visit& visit) {
  Extents index(axes.size(), 0);
  for (int64_t offset = 0;;) {
    visit(offset);
    size_t axis = axes.size();
    for (; axis > 0 && ++index[axis - 1] == axes[axis - 1].extent; --axis) {
      index[axis - 1] = 0;
      offset -= (axes[axis - 1].extent - 1) * axes[axis - 1].stride;
    }
    if (axis == 0) return;
    offset += axes[axis - 1].stride;
  }
}

// Calls `visit(first element, innermost axis)` for each row, in row-major order.
template <class Visit>
void for_each_row(const Tensor& tensor, const Visit& visit) {
  if (tensor.count == 0) return;
  Axes outer = axes_of(tensor);
  const Axis row = outer.back();
  outer.pop_back();
  for_each_offset(outer, [&](int64_t offset) { visit(tensor.data + offset, row); });
}

}  // namespace ddpffi
