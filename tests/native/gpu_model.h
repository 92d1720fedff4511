// A model on the stand-in for CUDA, and a backward that checks its gradients.
#pragma once

#include <cstring>

#include "ddp/reducer.h"
#include "gpu_ranks.h"

namespace ddpffi {

inline constexpr int kLayers = 4;
inline constexpr int64_t kLayerSize = 64;

class GpuParameter final : public ModelTensor {
 public:
  explicit GpuParameter(int64_t count = kLayerSize, Dtype dtype = DDP_FLOAT32)
      : value_(gpu_floats(count, dtype)) {
    fill_late(value_, cuda()->current_device());
  }

  const void* identity() const override { return this; }
  Form form() const override {
    return {true,         true,         value_.dtype, value_.dtype, value_.device_id,
            value_.shape, value_.count, true};
  }
  Tensor value(Access /*access*/) const override { return value_; }
  void check_as_parameter(const std::string& /*name*/) const override {}
  void report_to(const std::weak_ptr<GradientListener>& to) override { listener = to; }
  bool awaits_gradient() const override { return is_in_graph; }
  bool may_await_gradient() const override { return is_in_checkpoint; }
  void remove_gradient() override { gradient_.reset(); }
  uint8_t prepare_gradient(bool joined) override { return gradient_ && !joined ? kDense : kNone; }
  GradientVersion gradient_version() const override { return {this, version_}; }
  std::optional<Tensor> gradient(Access /*access*/) const override { return gradient_; }
  Tensor make_gradient() override {
    is_gradient_new_ = true;
    return gradient_.emplace(gpu_floats(value_.count, value_.dtype));
  }
  bool gradient_may_become_view() const override { return !gradient_ || is_gradient_new_; }
  void move_gradient_to(const Tensor& flat, int64_t offset) override {
    gradient_ = part_of(flat, offset, value_.shape);
  }
  void set_gradient(const Tensor& owning) override { gradient_ = owning; }
  std::optional<Tensor> take_gradient() override {
    auto taken = std::exchange(gradient_, std::nullopt);
    return is_gradient_new_ ? std::nullopt : taken;
  }
  void add_to_gradient(const Tensor& values) override {
    update_late(present_gradient(),
                [bare = plain_tensor(values.data, values.dtype, values.shape)](
                    size_t index, double value) { return value + values_in(bare)[index]; });
  }
  void end_sync(bool /*is_mean*/) override { is_gradient_new_ = false; }
  Tensor sparse_gradient(int64_t /*dimensions*/, double /*factor*/) const override { return {}; }

  // Adds to the gradient, as autograd does.
  void produce_gradient(double gradient) {
    if (gradient_) {
      update_late(*gradient_, [gradient](size_t, double value) { return value + gradient; });
    } else {
      fill_late(make_gradient(), gradient);
    }
    ++version_;
    const auto reducer = listener.lock();
    const auto lock = reducer->lock();
    reducer->on_gradient(*this, Arrival::kGradient);
  }

  const Tensor& present_gradient() const {
    if (!gradient_) fail(DDP_ERROR_INTERNAL, "the gradient of ", name, " is missing");
    return *gradient_;
  }

  void expect_gradient(double expected, const std::string& what, double tolerance = 0) const {
    expect_all(cuda()->to_cpu(present_gradient(), true), expected, what, tolerance);
  }

  std::weak_ptr<GradientListener> listener;
  bool is_in_graph = false;
  bool is_in_checkpoint = false;

 private:
  Tensor value_;
  std::optional<Tensor> gradient_;
  bool is_gradient_new_ = false;
  int64_t version_ = 0;
};

// For every GpuModel of this process.
inline bool gradient_as_bucket_view = false;

// A bucket for each layer, and a buffer.
struct GpuModel {
  explicit GpuModel(const std::shared_ptr<Group>& group, bool broadcasts_at_start = true) {
    Reducer::NamedTensors named;
    for (int layer = 0; layer < kLayers; ++layer) {
      named.push_back({concat(layer), layers.emplace_back(std::make_shared<GpuParameter>())});
    }
    reducer = Reducer::create(group, named, {{"buffer", buffer}},
                              {.bucket_cap_bytes = kLayerSize * sizeof(float),
                               .broadcast_at_start = broadcasts_at_start,
                               .gradient_as_bucket_view = gradient_as_bucket_view});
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
  // Hides the layers from the graph, as a reentrant checkpoint does.
  bool is_nested = false;

  // Returns how many NCCL calls there were before the syncs.
  int run(const Group& group, std::span<GpuModel> models) const {
    std::vector<GpuParameter*> layers;
    for (const GpuModel& model : models) {
      fill_late(model.buffer->value(Access::kWrite), static_cast<double>(group.rank() + 5));
      for (const auto& layer : model.layers) {
        (is_nested ? layer->is_in_checkpoint : layer->is_in_graph) = true;
        layer->remove_gradient();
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
    for (GpuParameter* layer : layers) layer->is_in_graph = layer->is_in_checkpoint = false;
    for (const GpuModel& model : models) {
      model.reducer->sync();
      expect_all(model.buffer->value(Access::kRead), 5, "a buffer");
    }
    for (int layer = 0; layer < std::ssize(layers); ++layer) {
      double sum = layer == unused && group.size() > 1 ? -gradient_of(1, layer) : 0;
      for (int64_t rank = 0; rank < group.size(); ++rank) sum += gradient_of(rank, layer);
      layers[layer]->expect_gradient(sum / static_cast<double>(group.size()),
                                     concat("the gradient of layer ", layer));
    }
    return calls;
  }

  // With gradient_as_bucket_view, all ranks may be told to repeat it.
  void run_or_repeat(const Group& group, std::span<GpuModel> models) const {
    const auto error = catch_error([&] { run(group, models); });
    if (!error) return;
    const bool is_lost = std::strstr(error->what(), "gradients are lost") != nullptr;
    if (!gradient_as_bucket_view || !is_lost) throw Error(*error);
    run(group, models);
  }

  static double gradient_of(int64_t rank, int layer) {
    return static_cast<double>(6 * (rank + layer + 1));
  }
};

using Owner = std::shared_ptr<Group>;

}  // namespace ddpffi
