// What gpu_ranks.cpp can run. Each scenario is one rank's part, and throws if it goes wrong.
#pragma once

#include <map>

#include "cuda_stand_in.h"
#include "group/create.h"
#include "tensor/owned.h"

namespace ddpffi {

using GpuScenarios = std::map<std::string_view, std::function<void(const std::shared_ptr<Group>&)>>;
GpuScenarios gpu_call_scenarios();
GpuScenarios gpu_order_scenarios();
GpuScenarios gpu_training_scenarios();

// Where the ranks met.
inline std::shared_ptr<Store> job_store;

// Rank r has GPU r.
inline Stream own_stream() { return cuda()->current_stream(cuda()->current_device()); }

inline Tensor gpu_floats(int64_t count) {
  return empty_like(plain_tensor(nullptr, DDP_FLOAT32, {&count, 1}, cuda()->current_device()));
}

inline std::span<float> floats_in(const Tensor& tensor) {
  return {reinterpret_cast<float*>(tensor.data), static_cast<size_t>(tensor.count)};
}

inline void fill_late(const Tensor& floats, double value, Stream stream = own_stream(),
                      Millis delay = Millis(2)) {
  const auto fill = [all = floats_in(floats), value] {
    std::ranges::fill(all, static_cast<float>(value));
  };
  stand_in::queue(stream, fill, delay);
}

// Now, whatever the streams have yet to do.
inline void expect_all(const Tensor& floats, double value, const std::string& what) {
  for (const float each : floats_in(floats))
    require(each == value, what, " is ", each, ", not ", value);
}

inline Request all_reduce_of(const Tensor& tensor) {
  Request request(Op::kAllReduce);
  request.outputs.push_back(tensor);
  return request;
}

inline Error error_of(const std::function<void()>& body, DdpErrorCode expected) {
  try {
    body();
  } catch (const Error& error) {
    require(error.code() == expected, "the wrong error: ", error.what());
    return error;
  }
  fail(DDP_ERROR_INTERNAL, "no error, where ", int{expected}, " was due");
}

}  // namespace ddpffi
