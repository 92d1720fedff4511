// The references to a tensor. Since torch 2.10 a Python object holds one even after the program has
// dropped that object, and it does not count here.
#pragma once

#include <cstddef>

namespace ddpffi {

template <class TorchTensor>
size_t live_use_count(const TorchTensor& tensor) {
  const auto* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
  if constexpr (requires { slot->has_unique_reference(); }) {
    if (tensor.use_count() > 1 && slot->has_unique_reference()) return tensor.use_count() - 1;
  }
  return tensor.use_count();
}

}  // namespace ddpffi
