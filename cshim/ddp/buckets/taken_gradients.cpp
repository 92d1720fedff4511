#include "ddp/buckets/taken_gradients.h"

#include "tensor/cuda.h"

namespace ddpffi {

void take_gradient(ModelTensor& parameter, const Arrivals& arrivals) {
  parameter.taken = {arrivals.epoch(), parameter.take_gradient()};
}

bool has_taken_gradient(const ModelTensor& parameter, const Arrivals& arrivals) {
  return parameter.taken && parameter.taken->epoch == arrivals.epoch();
}

bool put_back_gradient(ModelTensor& parameter, const Arrivals& arrivals) {
  const auto taken = std::exchange(parameter.taken, std::nullopt);
  if (!taken || taken->epoch != arrivals.epoch() || !taken->kept) return false;
  parameter.set_gradient(*taken->kept);
  return true;
}

void add_mean_to_gradient(ModelTensor& parameter, const Tensor& mean, const Arrivals& arrivals) {
  std::optional<Tensor> unsent = parameter.gradient(Access::kRead);
  if (unsent) keep_alive(*unsent);
  if (!put_back_gradient(parameter, arrivals) && unsent) return parameter.add_to_gradient(mean);
  const std::optional<Tensor> kept = parameter.gradient(Access::kWrite);
  copy_values(kept ? *kept : parameter.make_gradient(), mean);
  if (!unsent) return;
  parameter.add_to_gradient(*unsent);
  // It was allocated during backward, perhaps on another stream.
  if (unsent->gpu()) cuda()->record_stream(*unsent);
}

}  // namespace ddpffi
