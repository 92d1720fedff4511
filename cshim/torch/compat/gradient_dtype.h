// The dtype of a parameter's gradient, which since torch 2.10 may differ from its own.
#pragma once

namespace ddpffi {

template <class TorchTensor>
auto gradient_dtype(const TorchTensor& parameter) {
  if constexpr (requires { parameter.grad_dtype(); }) {
    return parameter.grad_dtype().value_or(parameter.scalar_type());
  } else {
    return parameter.scalar_type();
  }
}

}  // namespace ddpffi
