// Whether CPU tensors share memory.
#pragma once

#include "tensor/tensor.h"

namespace ddpffi {

// Whether the ranges from first to last byte intersect.
bool may_overlap(const Tensor& a, const Tensor& b);
// Whether two elements, of one tensor or of two, share a byte. Exact.
bool elements_overlap(std::span<const Tensor> tensors);

}  // namespace ddpffi
