// What gpu_ranks.cpp can run. Each scenario is one rank's part, and throws if it goes wrong.
#pragma once

#include <cmath>
#include <map>

#include "cuda_stand_in.h"
#include "group/create.h"
#include "tensor/owned.h"

namespace ddpffi {

using GpuScenarios = std::map<std::string_view, std::function<void(const std::shared_ptr<Group>&)>>;
GpuScenarios gpu_call_scenarios();
GpuScenarios gpu_order_scenarios();
GpuScenarios gpu_training_scenarios();
GpuScenarios gpu_work_scenarios();

// Where the ranks met.
inline std::shared_ptr<Store> job_store;

// Rank r has GPU r.
inline Stream own_stream() { return cuda()->current_stream(cuda()->current_device()); }

inline Tensor gpu_floats(int64_t count, Dtype dtype = DDP_FLOAT32) {
  return empty_like(plain_tensor(nullptr, dtype, {&count, 1}, cuda()->current_device()));
}

// The values as they are now, whatever the streams have yet to do.
inline std::vector<double> values_in(const Tensor& floats) {
  std::vector<double> values(floats.count);
  copy_values(plain_tensor(values.data(), DDP_FLOAT64, floats.shape),
              plain_tensor(floats.data, floats.dtype, floats.shape));
  return values;
}

// Queues a kernel, which no count includes, that gives each element a new value.
inline void update_late(const Tensor& floats, std::function<double(size_t, double)> update,
                        Stream stream = own_stream(), Millis delay = Millis(2)) {
  const auto kernel = [bare = plain_tensor(floats.data, floats.dtype, floats.shape),
                       update = std::move(update)] {
    std::vector<double> values = values_in(bare);
    for (size_t index = 0; double& value : values) value = update(index++, value);
    copy_values(bare, plain_tensor(values.data(), DDP_FLOAT64, bare.shape));
  };
  stand_in::queue(stream, kernel, delay);
}

inline void fill_late(const Tensor& floats, double value, Stream stream = own_stream(),
                      Millis delay = Millis(2)) {
  update_late(floats, [value](size_t, double) { return value; }, stream, delay);
}

inline void expect_all(const Tensor& floats, double value, const std::string& what,
                       double tolerance = 0) {
  for (const double each : values_in(floats)) {
    require(std::abs(each - value) <= tolerance * value, what, " is ", each, ", not ", value);
  }
}

inline Request all_reduce_of(const Tensor& tensor) {
  Request request(Op::kAllReduce);
  request.outputs.push_back(tensor);
  return request;
}

inline void wait_for_lost_rank(const Group& group) {
  while (!group.team().health().gone().any_lost()) std::this_thread::sleep_for(Millis(5));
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
