// The reducer on the stand-in for CUDA.
#include <csignal>

#include "elastic/membership.h"
#include "gpu/polling.h"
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
    for (const auto& layer : model[0].layers) layer->produce_gradient(6);
    model[0].reducer->sync();
    model[0].layers[0]->expect_gradient(6 / static_cast<double>(group->size()),
                                        "a gradient beside joined ranks");
  }
  model[0].reducer->join(false);
  Backward().run(*group, model);
}

// Two buckets of three parameters, whose sizes leave gaps.
void work_per_step(const Owner& group) {
  constexpr int64_t kBuckets = 2;
  constexpr int64_t kBucketBytes = sizeof(float) * 3 * kLayerSize;
  std::vector<std::shared_ptr<GpuParameter>> layers;
  Reducer::NamedTensors named;
  for (int layer = 0; layer < 3 * kBuckets; ++layer) {
    named.push_back(
        {concat(layer), layers.emplace_back(std::make_shared<GpuParameter>(kLayerSize - 1))});
  }
  const int64_t without_gradients = stand_in::counts().bytes_in_use;
  const auto reducer = Reducer::create(
      group, named, {}, {.bucket_cap_bytes = kBucketBytes, .on_divergence = DDP_DIVERGENCE_IGNORE});
  enum Gradients : uint8_t { kNew, kAccumulated, kKept, kOneKeptInEachBucket };
  int step = 0;
  for (const Gradients kind :
       {kNew, kOneKeptInEachBucket, kKept, kNew, kNew, kAccumulated, kAccumulated, kKept, kKept}) {
    const stand_in::Counts before = stand_in::counts();
    for (int index = 0; const auto& layer : layers) {
      const bool is_kept = kind == kKept || (kind == kOneKeptInEachBucket && index++ % 3 == 0);
      if (!is_kept) layer->remove_gradient();
      // The first step leaves views, and these are to have memory of their own.
      if (is_kept && kind != kKept) {
        layer->make_gradient();
        layer->end_sync(false);
      }
    }
    for (int pass = kind == kAccumulated ? 3 : 1; pass-- > 0;) {
      reducer->set_sync_enabled(pass == 0);
      for (const auto& layer : layers) {
        layer->produce_gradient(Backward::gradient_of(group->rank(), step + pass));
      }
    }
    reducer->sync();
    const stand_in::Counts after = stand_in::counts();
    for (const auto& layer : layers) {
      layer->expect_gradient(Backward::gradient_of(1, step), "a mean");
    }
    // One copy, and for gradients that are kept one copy back.
    const int64_t passes = kind == kNew || kind == kAccumulated ? 1 : 2;
    const int64_t launches = after.launches - before.launches;
    const int64_t written = after.bytes_written - before.bytes_written;
    require(launches == passes * kBuckets, "step ", step, " launched ", launches, " kernels");
    require(written <= passes * kBuckets * kBucketBytes, "step ", step, " wrote ", written,
            " bytes");
    require(after.nccl_calls - before.nccl_calls == kBuckets, "a bucket was sent twice");
    // The group's thread may let go of the last bucket just after the sync.
    const auto held = [&] { return stand_in::counts().bytes_in_use - without_gradients; };
    const auto is_one_copy = [&] { return held() <= kBuckets * kBucketBytes; };
    require(poll_until(Millis(2000), is_one_copy, GpuBackoff()), "step ", step, " holds ", held(),
            " bytes");
    ++step;
  }
}

// The gradient comes on one stream, and the sync runs later on another.
void two_streams(const Owner& group) {
  const auto layer = std::make_shared<GpuParameter>();
  const auto reducer =
      Reducer::create(group, {{"layer", layer}}, {}, {.on_divergence = DDP_DIVERGENCE_IGNORE});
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
  while (!group->team().health().gone().any_lost()) std::this_thread::sleep_for(Millis(5));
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
          {"work_per_step", work_per_step},
          {"two_streams", two_streams},
          {"killed_rank", killed_rank},
          {"changing_ranks", changing_ranks},
          {"interrupted_sync", interrupted_sync},
          {"interrupted_wrapping", interrupted_wrapping}};
}

}  // namespace ddpffi
