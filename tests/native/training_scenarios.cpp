// The reducer on plain memory, which needs no torch.
#include <cmath>

#include "ddp/reducer.h"
#include "group/create.h"
#include "scenarios.h"

namespace ddpffi {
namespace {

struct Trained {
  Trained(std::string name, int64_t count) : name(std::move(name)), value(count), gradient(count) {}

  static Tensor describe(std::vector<float>& floats) {
    return plain_tensor(floats.data(), DDP_FLOAT32, std::array{std::ssize(floats)});
  }

  std::string name;
  std::vector<float> value;
  std::vector<float> gradient;
};

// Rank r's gradient is 2r, so the mean is one less than the size, in every float type.
void step(Reducer& reducer, const Group& group, std::vector<Trained>& model, float tolerance = 0) {
  for (Trained& each : model) {
    std::ranges::fill(each.gradient, static_cast<float>(2 * group.rank()));
    if (group.rank() > 0 || each.name == "alone") reducer.mark_ready(each.name);
  }
  reducer.sync();
  for (const Trained& each : model) {
    const auto mean = static_cast<float>(group.size() - 1);
    const auto is_near = [&](float value) { return std::abs(value - mean) <= tolerance; };
    expect(std::ranges::all_of(each.gradient, is_near), "a sync", each.value.size());
  }
}

void training(const Seat& seat) {
  GroupOptions group_options;
  group_options.timeout = kTestTimeout;
  const auto group = form_group(seat.store, seat.rank, seat.size, group_options);
  std::vector<Trained> model{{"one", 1}, {"odd", 2051}, {"alone", 1 << 18}};
  Reducer::NamedTensors parameters;
  for (Trained& each : model) {
    each.value[0] = static_cast<float>(seat.rank);
    parameters.push_back(
        {each.name, std::make_shared<PlainModelTensor>(Trained::describe(each.value))});
  }
  const auto reducer =
      Reducer::create(group, parameters, {}, {.on_divergence = DDP_DIVERGENCE_RAISE});
  for (Trained& each : model) reducer->set_gradient(each.name, Trained::describe(each.gradient));
  // Equal values have the top code, so only the scale is rounded.
  for (const auto hook : {DDP_HOOK_INT8_COMPRESS, DDP_HOOK_INT4_COMPRESS}) {
    reducer->set_hook(hook);
    for (int turn = 0; turn < 2; ++turn) step(*reducer, *group, model, 1e-4);
  }
  for (const auto hook : {DDP_HOOK_FP16_COMPRESS, DDP_HOOK_BF16_COMPRESS, DDP_HOOK_ALLREDUCE}) {
    reducer->set_hook(hook);
    step(*reducer, *group, model);
  }

  if (seat.rank == 1) model[0].value[0] = 1;
  bool has_parted = false;
  try {
    reducer->sync();
  } catch (const Error& error) {
    has_parted = error.code() == DDP_ERROR_MISMATCH && error.ranks() == Ranks{1};
  }
  expect(has_parted, "comparing replicas");

  const auto reversed = split_group(*group, 0, -seat.rank, group_options);
  reducer->set_group(reversed);
  step(*reducer, *reversed, model);
  reducer->join(false);
}

}  // namespace

Scenarios training_scenarios() { return {{"training", training}}; }

}  // namespace ddpffi
