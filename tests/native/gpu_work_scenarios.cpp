// What a training step costs on the stand-in for CUDA: launches, passes and memory.
#include "gpu/polling.h"
#include "gpu_model.h"

namespace ddpffi {
namespace {

constexpr int64_t kBuckets = 4;
constexpr int64_t kLayersInBucket = 3;
// With the gaps that its layers leave.
constexpr int64_t kBucketSize = kLayersInBucket * kLayerSize;

// What has become of the last step's gradients.
enum Gradients : uint8_t {
  kNew,
  kAccumulated,
  kKept,
  kOneKeptElsewhereInEachBucket,
  kAllKeptElsewhere
};

bool has_kept_elsewhere(Gradients kind) {
  return kind == kOneKeptElsewhereInEachBucket || kind == kAllKeptElsewhere;
}

struct Variant {
  Dtype dtype;
  DdpBuiltinHook hook;
  // On NCCL.
  Dtype sent;
};

class MeasuredModel {
 public:
  MeasuredModel(const Owner& group, const Variant& variant, bool has_weights)
      : group_(group), variant_(variant), has_weights_(has_weights) {
    Reducer::NamedTensors named;
    for (int layer = 0; layer < kLayersInBucket * kBuckets; ++layer) {
      layers_.push_back(std::make_shared<GpuParameter>(kLayerSize - 1, variant.dtype));
      named.push_back({concat(layer), layers_.back()});
    }
    reducer_ = Reducer::create(group, named, {},
                               {.bucket_cap_bytes = bytes_of(variant.dtype),
                                .broadcast_at_start = false,
                                .gradient_as_bucket_view = gradient_as_bucket_view,
                                .on_divergence = DDP_DIVERGENCE_IGNORE});
    reducer_->set_hook(variant.hook);
    reducer_->set_weight(weight_of(group->rank()));
  }

  void step(Gradients kind) {
    const std::string what =
        concat("a step of kind ", int{kind}, " in ", dtype_name(variant_.dtype), " with hook ",
               int{variant_.hook}, has_weights_ ? " and weights" : "");
    reset_gradients(kind);
    const stand_in::Counts before = stand_in::counts();
    stand_in::take_peak_bytes();
    const int backwards = kind == kAccumulated ? 3 : 1;
    for (int left = backwards; left-- > 0;) {
      reducer_->set_sync_enabled(left == 0);
      for (const auto& layer : layers_) layer->produce_gradient(gradient_of(group_->rank()));
    }
    reducer_->sync();
    const stand_in::Counts after = stand_in::counts();
    const int64_t peak = stand_in::take_peak_bytes() - without_gradients_;
    for (const auto& layer : layers_) layer->expect_gradient(backwards * mean(), what, tolerance());

    const int64_t launches = after.launches - before.launches;
    const int64_t written = after.elements_written - before.elements_written;
    require(launches == passes(kind) * kBuckets, what, " launched ", launches, " kernels");
    require(written <= passes(kind) * kBuckets * kBucketSize, what, " wrote ", written, " values");
    require(after.nccl_calls - before.nccl_calls == kBuckets, what, " sent a bucket twice");
    require(peak <= most_memory(kind), what, " took ", peak, " bytes, not ", most_memory(kind));
    // The group's thread may let go of the last bucket just after the sync.
    const auto held = [&] { return stand_in::counts().bytes_in_use - without_gradients_; };
    const int64_t allowed = kBuckets * bytes_of(variant_.dtype);
    require(poll_until(
                Millis(2000), [&] { return held() <= allowed; }, GpuBackoff()),
            what, " holds ", held(), " bytes");
    has_left_views_ = kind == kNew || kind == kAccumulated;
  }

 private:
  static int64_t bytes_of(Dtype dtype) {
    return kBucketSize * static_cast<int64_t>(dtype_size(dtype));
  }
  static double gradient_of(int64_t rank) { return static_cast<double>(6 * (rank + 1)); }
  double weight_of(int64_t rank) const { return has_weights_ ? static_cast<double>(rank + 2) : 1; }
  bool converts() const { return variant_.sent != variant_.dtype; }

  double tolerance() const {
    if (variant_.dtype != DDP_FLOAT32 || converts()) return 0.01;
    return has_weights_ ? 1e-6 : 0;
  }

  double mean() const {
    double sum = 0;
    double weights = 0;
    for (int64_t rank = 0; rank < group_->size(); ++rank) {
      sum += weight_of(rank) * gradient_of(rank);
      weights += weight_of(rank);
    }
    return sum / weights;
  }

  // One copy into the bucket, and one out of it unless the gradients can simply view it.
  int64_t passes(Gradients kind) const {
    if (converts() || has_kept_elsewhere(kind)) return 2;
    if (kind != kKept) return 1;
    return gradient_as_bucket_view ? 0 : 2;
  }

  // Stock has the gradients, the buckets unless they are the same, and a hook's converted copies.
  int64_t most_memory(Gradients kind) const {
    const bool is_one_copy = gradient_as_bucket_view && !converts() && !has_kept_elsewhere(kind);
    const int64_t one_bucket = bytes_of(variant_.dtype);
    const int64_t most =
        (kBuckets + 1) * one_bucket + (is_one_copy ? 0 : kBuckets * bytes_of(variant_.sent));
    // By default, the last step's views stay reserved while new gradients accumulate.
    const bool reserves = kind == kAccumulated && has_left_views_ && !gradient_as_bucket_view;
    return reserves ? std::max(most, 2 * kBuckets * one_bucket) : most;
  }

  void reset_gradients(Gradients kind) {
    for (int index = 0; const auto& layer : layers_) {
      if (kind != kKept && kind != kAllKeptElsewhere) layer->remove_gradient();
      if (kind == kOneKeptElsewhereInEachBucket && index++ % kLayersInBucket == 0) {
        layer->make_gradient();
        layer->end_sync(false);
      }
      if (const auto kept = layer->gradient(Access::kWrite)) fill_late(*kept, 0);
    }
  }

  const Owner group_;
  const Variant variant_;
  const bool has_weights_;
  bool has_left_views_ = false;
  const int64_t without_gradients_ =
      stand_in::counts().bytes_in_use + kLayersInBucket * kBuckets * (kLayerSize - 1) *
                                            static_cast<int64_t>(dtype_size(variant_.dtype));
  std::vector<std::shared_ptr<GpuParameter>> layers_;
  std::shared_ptr<Reducer> reducer_;
};

void work_per_step(const Owner& group) {
  for (const Variant& variant : {Variant{DDP_FLOAT32, DDP_HOOK_ALLREDUCE, DDP_FLOAT32},
                                 {DDP_BFLOAT16, DDP_HOOK_ALLREDUCE, DDP_BFLOAT16},
                                 {DDP_FLOAT16, DDP_HOOK_ALLREDUCE, DDP_FLOAT32},
                                 {DDP_FLOAT32, DDP_HOOK_FP16_COMPRESS, DDP_FLOAT16},
                                 {DDP_FLOAT32, DDP_HOOK_BF16_COMPRESS, DDP_BFLOAT16}}) {
    for (const bool has_weights : {false, true}) {
      MeasuredModel model(group, variant, has_weights);
      for (const Gradients kind : {kNew, kKept, kNew, kKept, kAccumulated, kAccumulated, kKept,
                                   kKept, kOneKeptElsewhereInEachBucket, kAllKeptElsewhere, kNew}) {
        model.step(kind);
      }
    }
  }
}

// A rank that is out of inputs sends zeros, which need not be sent again.
void work_beside_joined_ranks(const Owner& group) {
  std::array model{GpuModel(group)};
  Backward().run(*group, model);
  if (group->rank() == 0) {
    const int calls_before = stand_in::counts().nccl_calls;
    for (const auto& layer : model[0].layers) {
      layer->remove_gradient();
      layer->produce_gradient(6);
    }
    model[0].reducer->sync();
    model[0].layers[0]->expect_gradient(3, "a gradient beside a joined rank");
    const int calls = stand_in::counts().nccl_calls - calls_before;
    require(calls == kLayers + 1, calls, " calls, not one for each bucket and one for the buffer");
  }
  model[0].reducer->join(false);
}

}  // namespace

GpuScenarios gpu_work_scenarios() {
  return {{"work_per_step", work_per_step}, {"work_beside_joined_ranks", work_beside_joined_ranks}};
}

}  // namespace ddpffi
