// torch.rb has no accessor for the at::Tensor inside a Torch::Tensor. This is the only native code.
#include <ATen/core/Tensor.h>

#include <rice/rice.hpp>

extern "C" void Init_tensor_address() {
  Rice::define_module("Ddpffi").define_singleton_function(
      "tensor_address", [](at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(&tensor); });
}
