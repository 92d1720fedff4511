#include "tensor/overlap.h"

#include <algorithm>
#include <vector>

#include "tensor/axes.h"

namespace ddpffi {
namespace {

// Addresses from `first` up to, but not including, `second`.
using Range = std::pair<const std::byte*, const std::byte*>;

// A tensor's bytes, whatever the order of its elements. The axes have positive strides, smallest
// first.
struct Footprint {
  explicit Footprint(const Tensor& tensor)
      : axes(axes_of(tensor)),
        start(tensor.data),
        element(static_cast<int64_t>(dtype_size(tensor.dtype))) {
    for (Axis& axis : axes) {
      if (axis.stride < 0) start += (axis.extent - 1) * axis.stride;
      axis.stride = std::abs(axis.stride);
    }
    std::ranges::sort(axes, {}, &Axis::stride);
  }

  Range range() const {
    const std::byte* end = start + element;
    for (const Axis& axis : axes) end += (axis.extent - 1) * axis.stride;
    return {start, end};
  }

  // True of slices, permutations and flips: each axis steps over all that the smaller ones span.
  bool nests() const {
    int64_t span = element;
    for (const Axis& axis : axes) {
      if (axis.stride < span) return false;
      span += (axis.extent - 1) * axis.stride;
    }
    return true;
  }

  Axes axes;
  const std::byte* start;
  int64_t element;
};

bool any_overlap(std::vector<Range>& ranges) {
  std::ranges::sort(ranges);
  return std::ranges::adjacent_find(ranges, [](const Range& a, const Range& b) {
           return a.second > b.first;
         }) != ranges.end();
}

// Decides the usual cases without looking at elements. Tensors that repeat with one stride, as the
// columns of a matrix do, are apart if their first repeats are, and all lie within one stride.
bool are_plainly_apart(std::vector<Footprint>& all) {
  if (!std::ranges::all_of(all, &Footprint::nests)) return false;
  std::vector<Range> ranges(all.size());
  for (int64_t period = INT64_MAX;;) {
    std::ranges::transform(all, ranges.begin(), &Footprint::range);
    const bool overlaps = any_overlap(ranges);
    if (std::ranges::max(ranges, {}, &Range::second).second - ranges[0].first > period)
      return false;
    if (!overlaps) return true;
    period = 0;
    for (Footprint& each : all) {
      if (!each.axes.empty()) period = std::max(period, each.axes.back().stride);
    }
    if (period == 0) return false;
    for (Footprint& each : all) {
      if (!each.axes.empty() && each.axes.back().stride == period) each.axes.pop_back();
    }
  }
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.count == 0 || b.count == 0) return false;
  const auto range_of = [](const Tensor& tensor) {
    return tensor.strides.empty() ? Range(tensor.data, tensor.data + tensor.size_in_bytes())
                                  : Footprint(tensor).range();
  };
  const Range first = range_of(a);
  const Range second = range_of(b);
  return first.first < second.second && second.first < first.second;
}

bool elements_overlap(std::span<const Tensor> tensors) {
  if (tensors.size() == 1 && tensors[0].strides.empty()) return false;
  std::vector<Footprint> footprints;
  for (const Tensor& tensor : tensors) {
    if (tensor.count == 0 || tensor.data == nullptr) continue;
    const auto [start, end] = footprints.emplace_back(tensor).range();
    // Elements that need more bytes than they span must overlap, as an expanded tensor's do.
    if (tensor.size_in_bytes() > static_cast<size_t>(end - start)) return true;
  }
  if (footprints.empty() || are_plainly_apart(footprints)) return false;

  std::vector<Range> ranges;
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

}  // namespace ddpffi
