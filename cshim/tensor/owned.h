// Tensors whose memory is ours, on the CPU or a GPU.
#pragma once

#include "tensor/tensor.h"

namespace ddpffi {

// Row-major and uninitialised, with the dtype, shape and device of `form`. A GPU must have passed
// require_gpu.
Tensor empty_like(const Tensor& form);
// One number in CPU memory, rounded to a floating-point dtype.
Tensor scalar_of(double value, Dtype dtype);
// Elements of a row-major tensor from `offset` on, in another shape. It shares the owner.
Tensor part_of(const Tensor& whole, int64_t offset, std::span<const int64_t> shape);
// Copies in row-major order between tensors of equal count, whatever their shapes, dtypes and
// devices. One of the two must be dense.
void copy_values(const Tensor& to, const Tensor& from);
void fill_with_zeros(const Tensor& dense);
// For floating-point values. Does nothing if `factor` is 1.
void scale_values(const Tensor& dense, double factor);
// Row-major, in memory of its own.
Tensor dense_cpu_copy(const Tensor& tensor);
inline std::span<const std::byte> bytes_of(const Tensor& dense) {
  return {dense.data, dense.size_in_bytes()};
}

// A tensor that we hand out, with the descriptors that refer to it.
class OwnedTensor {
 public:
  explicit OwnedTensor(Tensor tensor);

  const Tensor& tensor() const { return tensor_; }
  // Valid as long as this is, and the tensor keeps its shape.
  DdpTensorView view() const;

 private:
  Tensor tensor_;
  // Unlike the tensor's own strides, these are set even if it is row-major.
  Extents strides_;
  // An at::Tensor. `late_aten_` takes its place if the torch plug-in was loaded after construction.
  std::shared_ptr<void> aten_;
  mutable std::shared_ptr<void> late_aten_;
};

}  // namespace ddpffi
