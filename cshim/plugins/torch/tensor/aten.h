// Between at::Tensor and our own descriptions of tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "group/group.h"
#include "plugins/torch/functions.h"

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

// The same, but it keeps the memory's owner alive, in a storage of its own.
at::Tensor shared_aten(const Tensor& tensor);
// Describes a tensor for writing. The result keeps it alive.
Tensor hold_tensor(const at::Tensor& tensor);

}  // namespace ddpffi
