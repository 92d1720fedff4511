// The order of the reducer's NCCL calls among all others, on the stand-in for CUDA.
#include "gpu_model.h"

namespace ddpffi {
namespace {

// Two models, and backward has the user's calls and stock's. In some steps the ranks' graphs
// differ.
void busy_training(const Owner& group, bool stock_is_seen) {
  std::array models{GpuModel(group), GpuModel(group)};
  const std::array sums{gpu_floats(3), gpu_floats(3), gpu_floats(3)};
  std::shared_ptr<Work> work;
  for (int step = 0; step < 13; ++step) {
    const auto other_calls = [&](int layer) {
      if (layer == 7 && step >= 9) return stand_in::stock_all_reduce(sums[0], stock_is_seen);
      if (layer == 6) {
        for (const Tensor& each : sums) fill_late(each, 1);
        work = group->start(all_reduce_of(sums[0]));
      }
      if (layer == 5 || layer == 1) stand_in::stock_all_reduce(sums[1], stock_is_seen);
      if (Request sum = all_reduce_of(sums[2]); layer == 2) group->run(sum);
      if (layer == 0 && group->rank() == 0) stand_in::synchronize_device();
    };
    const int unused = step == 4 ? 6 : step == 5 ? 2 : step == 8 ? 1 : -1;
    const int calls = Backward{unused, other_calls}.run(*group, models);
    work->wait();
    const auto size = static_cast<double>(group->size());
    expect_all(sums[0], size, "the user's work");
    expect_all(sums[1], size * size, "stock's sums");
    expect_all(sums[2], size, "the user's sum");
    if (step == 3 || step == 12) {
      require(calls == 2 * kLayers + (step == 3 ? 4 : 5), "backward made ", calls, " NCCL calls");
    }
  }
}

// The later model's gradients come first, and so does its sync. Rank 1 fills no bucket in time.
void syncs_in_reverse(const Owner& group) {
  std::array models{GpuModel(group), GpuModel(group)};
  const std::array reversed{&models[1], models.data()};
  for (int step = 0; step < 5; ++step) {
    const bool skips = step == 3 && group->rank() == 1;
    for (GpuModel* model : reversed) {
      for (int index = kLayers; index-- > 0;) {
        const auto& layer = model->layers[index];
        layer->remove_gradient();
        if (!skips || index == 0) layer->produce_gradient(6);
      }
    }
    for (GpuModel* model : reversed) {
      model->reducer->sync();
      model->layers[1]->expect_gradient(step == 3 ? 4 : 6, "a mean");
    }
  }
}

// NCCL has read its variables before the library could set one, and so orders nothing.
void after_stocks_first_call(const Owner& group) {
  stand_in::stock_all_reduce(gpu_floats(0));
  busy_training(group, true);
}

void unordered_training(const Owner& group) {
  stand_in::exit_on_deadlock();
  busy_training(group, false);
}

// Nothing waits for stock's call, which is late on rank 0, before the next bucket starts.
void stocks_asynchronous_call(const Owner& group) {
  std::array model{GpuModel(group)};
  const auto call = [&](int layer) {
    if (layer == 1) stand_in::start_stock_call(Millis(group->rank() == 0 ? 30 : 0));
  };
  for (int step = 0; step < 3; ++step) Backward{-1, call}.run(*group, model);
}

// Rank 1 skips the last layer, so stock's call starts that bucket, inside an open group.
void open_group(const Owner& group) {
  GpuModel model(group);
  for (int step = 0; step < 3; ++step) {
    for (int layer = kLayers; layer-- > 0;) {
      model.layers[layer]->remove_gradient();
      if (step < 2 || group->rank() != 1 || layer != 0) model.layers[layer]->produce_gradient(6);
    }
    const Tensor ones = gpu_floats(2);
    fill_late(ones, 1);
    stand_in::in_open_group([&] {
      stand_in::start_stock_call(Millis(0));
      Request sum = all_reduce_of(ones);
      group->run(sum);
      expect_all(ones, 2, "a sum inside stock's open group");
    });
    model.reducer->sync();
    model.layers[0]->expect_gradient(step < 2 ? 6 : 3, "the last gradient");
  }
}

// Each rank's backward raises at another layer. Rank 0's may do so before its first gradient, and
// then its reducer hears nothing. The ranks then wait for their GPUs, or make a call.
void raising_backward(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  for (const int64_t earliest : {kLayers - 2, kLayers - 1}) {
    for (const bool waits : {true, false}) {
      const int64_t raising = earliest - group->rank();
      const auto raise = [&](int layer) { require(layer != raising, "out of memory"); };
      error_of([&] { Backward{-1, raise}.run(*group, model); }, DDP_ERROR_INVALID_ARGUMENT);
      for (const auto& layer : model[0].layers) layer->is_in_graph = false;
      if (raising != kLayers - 1) model[0].layers[0]->listener.lock()->abandon_backward();
      const Tensor ones = gpu_floats(1);
      fill_late(ones, 1);
      if (waits) cuda()->empty_cache();
      Request call = waits ? Request(Op::kBarrier) : all_reduce_of(ones);
      group->run(call);
      expect_all(ones, waits ? 1 : static_cast<double>(group->size()), "a sum after the error");
      earliest == kLayers - 1 ? Backward().run_or_repeat(*group, model)
                              : void(Backward().run(*group, model));
      require(Backward().run(*group, model) == kLayers, "the buckets no longer overlap");
    }
  }
}

// Rank 1 skips the first layer, so the call comes before all its gradients, and its graph does not
// show that any will come. That first happens in the first backward that is nested.
void nested_backward(const Owner& group) {
  std::array model{GpuModel(group)};
  const Tensor ones = gpu_floats(1);
  const auto call = [&](int layer) {
    if (layer != kLayers - 2) return;
    fill_late(ones, 1);
    Request sum = all_reduce_of(ones);
    group->run(sum);
    expect_all(ones, static_cast<double>(group->size()), "a sum inside backward");
  };
  for (int step = 0; step < 6; ++step) {
    Backward{step == 2 || step == 4 ? kLayers - 1 : -1, call, step >= 2}.run_or_repeat(*group,
                                                                                       model);
  }
}

// Rank 0's buckets wait for rank 1, which waits until rank 0 has had its message.
void message_behind_buckets(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  const bool receives = group->rank() == 0;
  const auto transfer = [&](int layer) {
    if (layer != (receives ? 0 : kLayers - 1)) return;
    const Tensor message = gpu_floats(3);
    fill_late(message, receives ? 0 : 9);
    Request request(receives ? Op::kRecv : Op::kSend);
    (receives ? request.outputs : request.inputs).push_back(message);
    request.root = receives ? 1 : 0;
    group->run(request);
    expect_all(message, 9, "a message");
    Request barrier(Op::kBarrier);
    group->run(barrier);
  };
  Backward{-1, transfer}.run(*group, model);
}

}  // namespace

GpuScenarios gpu_order_scenarios() {
  return {{"busy_training", [](const Owner& group) { busy_training(group, true); }},
          {"after_stocks_first_call", after_stocks_first_call},
          {"unordered_training", unordered_training},
          {"syncs_in_reverse", syncs_in_reverse},
          {"stocks_asynchronous_call", stocks_asynchronous_call},
          {"open_group", open_group},
          {"raising_backward", raising_backward},
          {"nested_backward", nested_backward},
          {"message_behind_buckets", message_behind_buckets}};
}

}  // namespace ddpffi
