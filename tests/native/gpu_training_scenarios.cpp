// The reducer on the stand-in for CUDA.
#include <csignal>

#include "elastic/membership.h"
#include "gpu_model.h"

namespace ddpffi {
namespace {

void plain_training(const Owner& group) {
  std::array model{GpuModel(group)};
  const int connections = stand_in::counts().connections;
  for (int step = 0; step < 4; ++step) {
    const int64_t steps_before = group->team().peer_table().steps();
    const int overlapped = Backward().run(*group, model);
    if (step == 0 || !group->options().uses_nccl()) continue;
    require(overlapped == kLayers, overlapped, " buckets overlapped with backward");
    // The roster counts the beginning of a call, and its end.
    const int64_t calls = (group->team().peer_table().steps() - steps_before) / 2;
    require(calls == 3, "a sync made ", calls,
            " calls, not the agreement, the buffers and the end");
  }
  require(stand_in::counts().connections == connections, "NCCL connected after the wrapping");
  for (const DdpBuiltinHook hook : {DDP_HOOK_FP16_COMPRESS, DDP_HOOK_BF16_COMPRESS}) {
    model[0].reducer->set_hook(hook);
    for (int step = 0; step < 2; ++step) Backward().run(*group, model);
  }
  // Rank 0 has a step more.
  if (group->rank() == 0) {
    for (const auto& layer : model[0].layers) {
      layer->remove_gradient();
      layer->produce_gradient(6);
    }
    model[0].reducer->sync();
    model[0].layers[0]->expect_gradient(6 / static_cast<double>(group->size()),
                                        "a gradient beside joined ranks");
  }
  model[0].reducer->join(false);
  Backward().run(*group, model);
}

// The gradient comes on one stream, and the sync runs later on another.
void two_streams(const Owner& group) {
  const auto layer = std::make_shared<GpuParameter>();
  const auto reducer = Reducer::create(
      group, {{"layer", layer}}, {},
      {.gradient_as_bucket_view = gradient_as_bucket_view, .on_divergence = DDP_DIVERGENCE_IGNORE});
  reducer->set_hook(DDP_HOOK_BF16_COMPRESS);
  const Stream callers = own_stream();
  const Stream leafs = cuda()->side_stream(callers.device);
  for (int step = 0; step < 3; ++step) {
    layer->remove_gradient();
    cuda()->record(callers)->precede(leafs);
    cuda()->on_streams({&leafs, 1}, [&] { layer->produce_gradient(6); });
    // The rest of backward, and then autograd's wait for the leaf's stream.
    stand_in::queue(callers, [] {}, Millis(50));
    cuda()->record(leafs)->precede(callers);
    reducer->sync();
    layer->expect_gradient(6, "the gradient");
  }
}

// Buckets have started when rank 1's last layer gets a second gradient, on another stream. Later,
// rank 0 alone changes its weight, at last to 0.
void stale_buckets(const Owner& group) {
  std::array model{GpuModel(group)};
  const auto& layers = model[0].layers;
  const Stream callers = own_stream();
  const Stream leafs = cuda()->side_stream(callers.device);
  for (const bool keeps_gradients : {false, true}) {
    model[0].reducer->set_weight(1);
    for (int step = 0; step < 6; ++step) Backward().run(*group, model);
    for (const double weight : {1, 3, 0, 0, 0}) {
      if (group->rank() == 0) model[0].reducer->set_weight(weight);
      for (const auto& layer : layers) {
        keeps_gradients ? fill_late(layer->present_gradient(), 0) : layer->remove_gradient();
      }
      cuda()->record(callers)->precede(leafs);
      cuda()->on_streams({&leafs, 1}, [&] {
        for (const auto& layer : layers) layer->produce_gradient(group->rank() == 0 ? 8 : 16);
        if (group->rank() == 1) layers.back()->produce_gradient(32);
      });
      stand_in::queue(callers, [] {}, Millis(20));
      cuda()->record(leafs)->precede(callers);
      model[0].reducer->sync();
      layers[0]->expect_gradient((8 * weight + 16) / (weight + 1), "a gradient that came once");
      layers.back()->expect_gradient((8 * weight + 48) / (weight + 1), "one that came twice");
    }
  }
}

// The others are waiting for their GPUs, in the user's code, when rank 1 dies.
void killed_rank(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  const auto die = [&](int layer) {
    if (layer == 2 && group->rank() == 1) raise(SIGKILL);
    if (layer == 0) stand_in::synchronize_device();
  };
  const Error error = error_of([&] { Backward{-1, die}.run(*group, model); }, DDP_ERROR_PEER_LOST);
  require(error.ranks() == Ranks{1}, error.what());
}

// Of four ranks, the last dies with buckets in flight. The next leaves, and comes back as a
// newcomer.
void changing_ranks(const Owner& first) {
  Owner group = first;
  std::vector<GpuModel> model;
  const auto train_on = [&](const Owner& next) {
    stand_in::resize_job(static_cast<int32_t>(next->size()));
    std::exchange(group, next)->close();
    if (model.empty()) {
      model.emplace_back(group);
    } else {
      model[0].reducer->set_group(group);
    }
    for (int step = 0; step < 3; ++step) Backward().run(*group, model);
  };
  const auto lose_last_rank = [&](const Backward& backward) {
    const Ranks last{group->size() - 1};
    const Error error = error_of([&] { backward.run(*group, model); }, DDP_ERROR_PEER_LOST);
    require(error.ranks() == last, error.what());
    train_on(shrink_group(*group, group->options().timeout));
    require(group->size() == last[0], group->size(), " ranks are left");
  };
  const auto die = [&](int layer) {
    if (layer == 1 && group->rank() == 3) raise(SIGKILL);
  };

  model.emplace_back(group);
  Backward().run(*group, model);
  lose_last_rank({-1, die});
  if (group->rank() == 2) {
    model.clear();
    group->close();
    train_on(join_group(*job_store, group->options()));
  } else {
    lose_last_rank({});
    Owner grown;
    while (!grown) grown = grow_group(*group, *job_store);
    train_on(grown);
  }
  require(group->size() == 3 && group->rank() == first->rank(), "the grown group is another");
  model.clear();
  group->close();
}

// Rank 0 is interrupted in its sync, with buckets in flight that no peer has launched.
void interrupted_sync(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  if (group->rank() == 0) {
    const auto interrupt_later = [](int layer) {
      if (layer > 0) return;
      set_interrupt_check(
          std::make_shared<InterruptCheck>([](void*) { return 1; }, nullptr, nullptr));
    };
    error_of([&] { Backward{-1, interrupt_later}.run(*group, model); }, DDP_ERROR_INTERRUPTED);
    return stand_in::synchronize_device();
  }
  wait_for_lost_rank(*group);
  error_of([&] { Backward().run(*group, model); }, DDP_ERROR_ABORTED);
}

void interrupted_wrapping(const Owner& group) {
  stand_in::stall_connections();
  const auto once_connecting = [](void*) { return stand_in::counts().connections; };
  if (group->rank() == 0) {
    set_interrupt_check(std::make_shared<InterruptCheck>(once_connecting, nullptr, nullptr));
  }
  error_of([&] { GpuModel(group, false); },
           group->rank() == 0 ? DDP_ERROR_INTERRUPTED : DDP_ERROR_ABORTED);
}

}  // namespace

GpuScenarios gpu_training_scenarios() {
  return {{"plain_training", plain_training},
          {"two_streams", two_streams},
          {"stale_buckets", stale_buckets},
          {"killed_rank", killed_rank},
          {"changing_ranks", changing_ranks},
          {"interrupted_sync", interrupted_sync},
          {"interrupted_wrapping", interrupted_wrapping}};
}

}  // namespace ddpffi
