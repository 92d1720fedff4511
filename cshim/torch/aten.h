// Between at::Tensor and our own descriptions of tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "group/group.h"

namespace ddpffi {

inline at::Tensor aten_tensor(c10::TensorImpl* impl) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

// `tensor` must outlast the result, unless that is passed to keep_alive.
inline Tensor borrow_tensor(const at::Tensor& tensor, Access access) {
  return borrow_tensor(tensor.unsafeGetTensorImpl(), access);
}

// The torch tensor itself, or one that borrows the plain memory.
at::Tensor as_aten(const Tensor& tensor);

// A tensor over CPU memory that it keeps alive, with a storage of its own.
at::Tensor tensor_over(std::shared_ptr<std::byte> memory, size_t size, c10::ScalarType type,
                       c10::IntArrayRef shape, c10::IntArrayRef strides);

// See ddpffi_alias_tensor.
void alias_tensor(const at::Tensor& target, const at::Tensor& source);

// The two halves of PG_empty: checking its arguments, and the collective.
Tensor describe_empty(Dtype dtype, std::span<const int64_t> shape);
at::Tensor empty_like(Group& group, const Tensor& wanted);

// A tensor that we hand out, with the descriptors that refer to it.
class OwnedTensor {
 public:
  explicit OwnedTensor(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  const at::Tensor& tensor() const { return tensor_; }
  // Valid as long as this is, and the tensor keeps its shape.
  DdpTensorView view();

 private:
  at::Tensor tensor_;
};

}  // namespace ddpffi
