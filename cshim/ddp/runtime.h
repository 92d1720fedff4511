// What the reducer needs of the runtime that holds a model, and what that runtime tells it.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "tensor/owned.h"

namespace ddpffi {

class Bucket;
class ModelTensor;

enum class Arrival : uint8_t {
  // The parameter has a gradient now, and must still have it at the sync.
  kGradient,
  kPerhapsGradient,
  // A gradient will arrive before this backward ends, and no further call will report it.
  kAnnounced
};

// The reducer, as a runtime sees it.
class GradientListener {
 public:
  explicit GradientListener(uint64_t order) : order(order) {}
  virtual ~GradientListener() = default;

  // Returns an empty lock in a forked child, which must not touch the buckets' shared memory.
  virtual std::unique_lock<std::recursive_mutex> lock() = 0;
  // Called under lock() when backward has reached a parameter. Returns whether a sync is due.
  virtual bool on_gradient(ModelTensor& parameter, Arrival arrival) = 0;
  // Returns whether the later listeners of this backward should still finish.
  virtual bool finish_backward() = 0;
  // Replaces finish_backward() if backward raised. Any thread may call it, so it must not block.
  virtual void abandon_backward() = 0;
  // Called if finish_backward() threw at a point where the runtime cannot raise an error.
  virtual void report_later(const Error& error) = 0;
  // Whether a sync would fail because a parameter has been replaced without DDP_rebind.
  virtual bool has_replaced_parameter() = 0;
  // Asked as a backward starts. Whether abandon_backward() is due even if it raises before the
  // first gradient.
  virtual bool must_hear_of_early_failure() = 0;

  // The listeners of one backward finish in the order in which they were made.
  const uint64_t order;
  // The last backward at whose end this is to finish. The runtime sets it under lock().
  int last_backward = -1;
};

// A parameter or a buffer, however many names it has.
class ModelTensor {
 public:
  struct Form {
    // If this is false, the other fields are not set.
    bool has_plain_memory = false;
    bool requires_grad = false;
    Dtype dtype = 0;
    Dtype gradient_dtype = 0;
    std::optional<int32_t> gpu{};
    std::span<const int64_t> shape{};
    int64_t count = 0;
    bool is_row_major = false;
  };
  // Ranks combine these bits with "or". The higher bits hold a sparse gradient's sparse_dim().
  enum GradientState : uint8_t { kNone = 0, kDense = 1, kSparse = 2 };
  // Who else uses a buffer's memory.
  enum class Sharing : uint8_t {
    kNobody,
    // Another tensor, which a graph may have saved.
    kAlias,
    // Probably a graph that awaits a backward.
    kGraph
  };
  // Changes when the gradient is replaced or written to.
  using GradientVersion = std::pair<const void*, int64_t>;

  virtual ~ModelTensor() = default;

  // Equal for two objects that stand for one tensor.
  virtual const void* identity() const = 0;
  virtual Form form() const = 0;
  virtual Tensor value(Access access) const = 0;

  // For a sparse tensor: the dense ones that hold its indices and values.
  virtual std::vector<Tensor> sparse_parts() const { return {}; }
  // Describes a tensor without plain memory. Its parts can be copied between ranks that agree here.
  virtual std::string describe_layout() const { return {}; }
  // Throws if it has values that cannot be copied to another rank.
  virtual void require_copyable(const std::string& /*given_name*/) const {}
  virtual Sharing sharing() { return Sharing::kNobody; }
  // Makes autograd refuse the graphs that saved its earlier values.
  virtual void note_changed() {}

  // The remaining methods are for parameters. This one throws if the tensor cannot be a parameter.
  virtual void check_as_parameter(const std::string& given_name) const = 0;
  virtual void report_to(const std::weak_ptr<GradientListener>& /*listener*/) {}
  // Whether this thread is in a backward that will give it a gradient. Asked only before the first
  // gradient of a backward, and after its sync.
  virtual bool awaits_gradient() const { return false; }
  // Whether this thread is in a backward that may yet reach it through a nested one, which cannot
  // be seen in advance. Asked only when awaits_gradient() is false for all parameters.
  virtual bool may_await_gradient() const { return false; }
  // Whether only the reducer still holds it.
  virtual bool is_abandoned() const { return false; }
  // Starts a sync, and returns a GradientState. Unless `out_of_inputs`, the gradient is writable.
  virtual uint8_t prepare_gradient(bool out_of_inputs) = 0;
  // Ends a successful sync. `is_mean` says that other ranks have added to the gradient.
  virtual void end_sync(bool /*is_mean*/) {}
  virtual void remove_gradient() {}
  virtual GradientVersion gradient_version() const = 0;
  // Copies the gradient to `dense`, or zeros if it is missing or sparse. Returns its version.
  virtual GradientVersion copy_gradient(const Tensor& dense) const {
    copy_or_zero(dense);
    return gradient_version();
  }
  void copy_or_zero(const Tensor& dense) const {
    const std::optional<Tensor> values = gradient(Access::kRead);
    values && values->count == dense.count ? copy_values(dense, *values) : fill_with_zeros(dense);
  }
  // Nothing if it is missing or sparse.
  virtual std::optional<Tensor> gradient(Access access) const = 0;
  // Gives a parameter that has no gradient a dense, uninitialised one.
  virtual Tensor make_gradient() = 0;
  // Whether set_gradient could give it other memory, and nobody would notice.
  virtual bool gradient_may_move() const { return false; }
  virtual void set_gradient(const Tensor& /*owning*/) {}
  // Whether the gradient is missing, or was made since the last sync and has an address that the
  // program cannot know.
  virtual bool gradient_may_become_view() const { return false; }
  // Makes the elements of `flat` from `offset` on the gradient. `flat` is a whole tensor on a
  // GPU, from empty_like.
  virtual void move_gradient_to(const Tensor& /*flat*/, int64_t /*offset*/) {}
  // Removes a dense gradient. Returns it, unless it was made since the last sync.
  virtual std::optional<Tensor> take_gradient() { return std::nullopt; }
  // `values` has the parameter's shape, and the gradient must be dense.
  virtual void add_to_gradient(const Tensor& /*values*/) {}
  virtual void make_gradient_dense() {}
  // The gradient times `factor`, in memory that the result owns. It has no entries if `factor` is
  // 0, or if there is no gradient.
  virtual Tensor sparse_gradient(int64_t sparse_dimensions, double factor) const = 0;

  // The reducer keeps the remaining fields. This is the first of the tensor's names.
  std::string name;
  bool is_parameter = false;
  // Stays true once it has required grad, so that freezing and unfreezing it moves no buckets.
  bool trained = false;
  Bucket* bucket = nullptr;
  size_t slot = 0;
  // It was bound after the ranks had compared their models, and they must still compare its values.
  bool is_new = false;
  struct {
    // By the clock of Arrivals.
    int64_t latest = 0;
    int64_t latest_gradient = 0;
    int count = 0;
    // A parameter inside two reentrant checkpoints gets two gradients, and an unused one none.
    int expected = 0;
    int shortfalls = 0;
    // How many other NCCL calls this backward had made before the latest arrival.
    int64_t nccl_calls = 0;
  } arrivals;
  // Set while a bucket has the gradient's values and the parameter does not. See taken_gradients.h.
  struct TakenGradient {
    // See Arrivals::epoch.
    int64_t epoch;
    // The result of take_gradient().
    std::optional<Tensor> kept;
  };
  std::optional<TakenGradient> taken;
};

// These two do nothing of torch's unless its plug-in has been loaded.

// Runs `body` with autograd recording nothing, and outside inference mode.
inline void without_autograd(const std::function<void()>& body) {
  const TorchPlugin* torch = loaded_torch_plugin;
  torch != nullptr ? torch->run_without_autograd(body) : body();
}
// An event in torch's profiler, which lasts until the result is destroyed.
inline std::shared_ptr<void> record_event(const char* name,
                                          std::initializer_list<int64_t> inputs = {}) {
  const TorchPlugin* torch = loaded_torch_plugin;
  return torch != nullptr ? torch->start_profiler_event(name, inputs) : nullptr;
}

}  // namespace ddpffi
