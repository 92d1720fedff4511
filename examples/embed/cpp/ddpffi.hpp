// Exceptions, owning handles and descriptors, for C++ programs that use ddpffi with libtorch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ddpffi.h>
#include <torch/nn/module.h>

#include <exception>
#include <memory>
#include <stdexcept>
#include <vector>

namespace ddp {

struct Error : std::runtime_error {
  explicit Error(const DdpError* error)
      : std::runtime_error(Error_message(error)), code(Error_code(error)) {}

  int32_t code;
};

inline void check(DdpError* error) {
  const std::unique_ptr<DdpError, decltype(&Error_Free)> owner(error, Error_Free);
  if (error != nullptr) throw Error(error);
}

struct Free {
  // A destructor cannot pass an error on, so the library reports any lost work.
  void operator()(DdpGroup* group) const {
    Error_Free(std::uncaught_exceptions() ? PG_FreeAfterError(group) : PG_FreeInFinalizer(group));
  }
  void operator()(DdpReducer* reducer) const { Error_Free(DDP_Free(reducer)); }
};
using Group = std::unique_ptr<DdpGroup, Free>;
using Reducer = std::unique_ptr<DdpReducer, Free>;

inline Group group_from_environment(const char* backend) {
  DdpGroupOptions options{};
  options.struct_size = sizeof options;
  options.backend = backend;
  DdpGroup* group = nullptr;
  check(PG_NewFromEnv(&options, &group));
  return Group(group);
}

// The descriptors point into `tensors`.
inline std::vector<DdpNamedTensor> describe(torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<DdpNamedTensor> described;
  for (auto& item : tensors) {
    DdpTensor tensor{};
    tensor.kind = DDP_TENSOR_ATEN;
    tensor.data = &item.value();
    described.push_back({item.key().c_str(), tensor});
  }
  return described;
}

// While the result lives, each backward through `model` ends with gradients averaged over `group`.
inline Reducer data_parallel(const Group& group, const torch::nn::Module& model) {
  auto named_parameters = model.named_parameters();
  auto named_buffers = model.named_buffers();
  const auto parameters = describe(named_parameters);
  const auto buffers = describe(named_buffers);
  DdpReducer* reducer = nullptr;
  check(DDP_New(group.get(), parameters.data(), std::ssize(parameters), buffers.data(),
                std::ssize(buffers), nullptr, &reducer));
  return Reducer(reducer);
}

}  // namespace ddp
