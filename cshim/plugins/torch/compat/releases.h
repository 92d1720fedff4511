// What differs between torch's releases. The DDPFFI_OVERRIDE macros mark virtual functions that
// only some releases have.
#pragma once

#include <torch/version.h>

#include <cstddef>

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define DDPFFI_OVERRIDE_SINCE_2_14 override
#else
#define DDPFFI_OVERRIDE_SINCE_2_14
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define DDPFFI_OVERRIDE_SINCE_2_16 override
#define DDPFFI_TORCH_RECORDS_EVERY_BACKEND true
#else
#define DDPFFI_OVERRIDE_SINCE_2_16
#define DDPFFI_TORCH_RECORDS_EVERY_BACKEND false
#endif

namespace ddpffi {

// The dtype of a parameter's gradient, which since torch 2.10 may differ from its own.
template <class TorchTensor>
auto gradient_dtype(const TorchTensor& parameter) {
  if constexpr (requires { parameter.grad_dtype(); }) {
    return parameter.grad_dtype().value_or(parameter.scalar_type());
  } else {
    return parameter.scalar_type();
  }
}

// The references to a tensor. Since torch 2.10 a Python object holds one even after the program has
// dropped that object, and it does not count here.
template <class TorchTensor>
size_t live_use_count(const TorchTensor& tensor) {
  const auto* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
  if constexpr (requires { slot->has_unique_reference(); }) {
    if (tensor.use_count() > 1 && slot->has_unique_reference()) return tensor.use_count() - 1;
  }
  return tensor.use_count();
}

}  // namespace ddpffi
