// The reducer on the stand-in for CUDA.
#include <csignal>

#include "ddp/reducer.h"
#include "elastic/membership.h"
#include "gpu_ranks.h"

namespace ddpffi {
namespace {

constexpr int kLayers = 4;
constexpr int64_t kLayerSize = 64;

class GpuParameter final : public ModelTensor {
 public:
  GpuParameter() { fill_late(value_, cuda()->current_device()); }

  const void* identity() const override { return this; }
  Form form() const override {
    return {true, true, DDP_FLOAT32, DDP_FLOAT32, value_.device_id, value_.shape, kLayerSize, true};
  }
  Tensor value(Access /*access*/) const override { return value_; }
  void check_as_parameter(const std::string& /*name*/) const override {}
  void report_to(const std::weak_ptr<GradientListener>& to) override { listener = to; }
  bool awaits_gradient() const override { return is_in_graph; }
  uint8_t prepare_gradient(bool joined) override {
    return has_gradient && !joined ? kDense : kNone;
  }
  GradientVersion gradient_version() const override { return {this, version_}; }
  std::optional<Tensor> gradient(Access /*access*/) const override {
    return has_gradient ? std::optional(gradient_) : std::nullopt;
  }
  Tensor make_gradient() override {
    has_gradient = true;
    return gradient_;
  }
  Tensor sparse_gradient(int64_t /*dimensions*/, double /*factor*/) const override { return {}; }

  void produce_gradient(double gradient) {
    fill_late(make_gradient(), gradient);
    ++version_;
    const auto reducer = listener.lock();
    const auto lock = reducer->lock();
    reducer->on_gradient(*this, Arrival::kGradient);
  }

  std::weak_ptr<GradientListener> listener;
  bool is_in_graph = false;
  bool has_gradient = false;

 private:
  Tensor value_ = gpu_floats(kLayerSize);
  Tensor gradient_ = gpu_floats(kLayerSize);
  int64_t version_ = 0;
};

// A bucket for each layer, and a buffer.
struct GpuModel {
  explicit GpuModel(const std::shared_ptr<Group>& group, bool broadcasts_at_start = true) {
    Reducer::NamedTensors named;
    for (int layer = 0; layer < kLayers; ++layer) {
      named.push_back({concat(layer), layers.emplace_back(std::make_shared<GpuParameter>())});
    }
    reducer = Reducer::create(group, named, {{"buffer", buffer}},
                              {.bucket_cap_bytes = kLayerSize * sizeof(float),
                               .broadcast_at_start = broadcasts_at_start});
  }

  std::vector<std::shared_ptr<GpuParameter>> layers;
  std::shared_ptr<GpuParameter> buffer = std::make_shared<GpuParameter>();
  std::shared_ptr<Reducer> reducer;
};

struct Backward {
  // Counted from the first layer of the first model. Rank 1 gives it no gradient.
  int unused = -1;
  // Before each layer's gradient.
  std::function<void(int)> before_layer = [](int) {};

  // Returns how many NCCL calls there were before the syncs.
  int run(const Group& group, std::span<GpuModel> models) const {
    std::vector<GpuParameter*> layers;
    for (const GpuModel& model : models) {
      fill_late(model.buffer->value(Access::kWrite), static_cast<double>(group.rank() + 5));
      for (const auto& layer : model.layers) {
        layer->is_in_graph = true;
        layer->has_gradient = false;
        layers.push_back(layer.get());
      }
    }
    const int calls_before = stand_in::counts().nccl_calls;
    for (auto layer = static_cast<int>(layers.size()); layer-- > 0;) {
      before_layer(layer);
      if (layer == unused && group.rank() == 1) continue;
      layers[layer]->produce_gradient(gradient_of(group.rank(), layer));
    }
    const int calls = stand_in::counts().nccl_calls - calls_before;
    for (GpuParameter* layer : layers) layer->is_in_graph = false;
    for (const GpuModel& model : models) {
      model.reducer->sync();
      expect_all(model.buffer->value(Access::kRead), 5, "a buffer");
    }
    for (int layer = 0; layer < std::ssize(layers); ++layer) {
      double sum = layer == unused && group.size() > 1 ? -gradient_of(1, layer) : 0;
      for (int64_t rank = 0; rank < group.size(); ++rank) sum += gradient_of(rank, layer);
      expect_all(cuda()->to_cpu(layers[layer]->make_gradient(), true),
                 sum / static_cast<double>(group.size()), concat("the gradient of layer ", layer));
    }
    return calls;
  }

  static double gradient_of(int64_t rank, int layer) {
    return static_cast<double>(6 * (rank + layer + 1));
  }
};

using Owner = std::shared_ptr<Group>;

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
  model[0].reducer->set_hook(DDP_HOOK_BF16_COMPRESS);
  for (int step = 0; step < 2; ++step) Backward().run(*group, model);
  // Rank 0 has a step more.
  if (group->rank() == 0) {
    for (const auto& layer : model[0].layers) layer->produce_gradient(6);
    model[0].reducer->sync();
    expect_all(cuda()->to_cpu(model[0].layers[0]->make_gradient(), true),
               6 / static_cast<double>(group->size()), "a gradient beside joined ranks");
  }
  model[0].reducer->join(false);
  Backward().run(*group, model);
}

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
        layer->has_gradient = false;
        if (!skips || index == 0) layer->produce_gradient(6);
      }
    }
    for (GpuModel* model : reversed) {
      model->reducer->sync();
      expect_all(cuda()->to_cpu(model->layers[1]->make_gradient(), true), step == 3 ? 4 : 6,
                 "a mean");
    }
  }
}

// Each rank's backward raises at another layer, and then all make a call.
void raising_backward(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  const auto raise = [&](int layer) { require(layer != group->rank(), "out of memory"); };
  error_of([&] { Backward{-1, raise}.run(*group, model); }, DDP_ERROR_INVALID_ARGUMENT);
  for (const auto& layer : model[0].layers) layer->is_in_graph = false;
  model[0].layers[0]->listener.lock()->abandon_backward();
  Request sum = all_reduce_of(gpu_floats(1));
  group->run(sum);
  for (int step = 0; step < 2; ++step) Backward().run(*group, model);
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
  const auto train_on = [&](const Owner& next, int epoch) {
    stand_in::resize_job(static_cast<int32_t>(next->size()), epoch);
    std::exchange(group, next)->close();
    if (model.empty()) {
      model.emplace_back(group);
    } else {
      model[0].reducer->set_group(group);
    }
    for (int step = 0; step < 3; ++step) Backward().run(*group, model);
  };
  const auto lose_last_rank = [&](const Backward& backward, int epoch) {
    const Ranks last{group->size() - 1};
    const Error error = error_of([&] { backward.run(*group, model); }, DDP_ERROR_PEER_LOST);
    require(error.ranks() == last, error.what());
    train_on(shrink_group(*group, group->options().timeout), epoch);
    require(group->size() == last[0], group->size(), " ranks are left");
  };
  const auto die = [&](int layer) {
    if (layer == 1 && group->rank() == 3) raise(SIGKILL);
  };

  model.emplace_back(group);
  Backward().run(*group, model);
  lose_last_rank({-1, die}, 1);
  if (group->rank() == 2) {
    model.clear();
    group->close();
    train_on(join_group(*job_store, group->options()), 3);
  } else {
    lose_last_rank({}, 2);
    Owner grown;
    while (!grown) grown = grow_group(*group, *job_store);
    train_on(grown, 3);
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
          {"busy_training", [](const Owner& group) { busy_training(group, true); }},
          {"unordered_training", [](const Owner& group) { busy_training(group, false); }},
          {"syncs_in_reverse", syncs_in_reverse},
          {"raising_backward", raising_backward},
          {"killed_rank", killed_rank},
          {"changing_ranks", changing_ranks},
          {"interrupted_sync", interrupted_sync},
          {"interrupted_wrapping", interrupted_wrapping}};
}

}  // namespace ddpffi
