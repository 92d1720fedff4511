// What the reducer needs of the runtime that holds a model, and what that runtime tells it.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "tensor/tensor.h"

namespace ddpffi {

class Bucket;
class ModelTensor;

enum class Arrival : uint8_t {
  // The parameter has a gradient now, and must still have it at the sync.
  kGradient,
  kPerhapsGradient,
  // One will come before this backward ends, with no further word.
  kAnnounced
};

// The reducer, as a runtime sees it.
class GradientListener {
 public:
  GradientListener();
  virtual ~GradientListener() = default;

  // Owns nothing in a forked child, which shares the buckets' memory and must leave it alone.
  virtual std::unique_lock<std::recursive_mutex> lock() = 0;
  // Under that lock, when backward has reached a parameter. Returns whether a sync is due.
  virtual bool on_gradient(ModelTensor& parameter, Arrival arrival) = 0;
  // Returns whether the later listeners of this backward should still finish.
  virtual bool finish_backward() = 0;
  // In place of that, if backward raised. From any thread, so it must not block.
  virtual void abandon_backward() = 0;

  // The listeners of one backward finish in the order in which they were made.
  const uint64_t order;
  // For the runtime, under the lock: the last backward that it has asked to finish this.
  int last_backward = -1;
};

// A parameter or a buffer, however many names it has.
class ModelTensor {
 public:
  struct Form {
    // The rest is unknown without it.
    bool has_plain_memory = false;
    bool requires_grad = false;
    Dtype dtype = 0;
    Dtype gradient_dtype = 0;
    std::optional<int32_t> gpu{};
    std::span<const int64_t> shape{};
    int64_t count = 0;
    bool is_row_major = false;
  };
  // Bits that ranks combine with "or". The rest of a sparse gradient's counts its sparse
  // dimensions.
  enum GradientState : uint8_t { kNone = 0, kDense = 1, kSparse = 2 };
  // Changes when the gradient is replaced or written to.
  using GradientVersion = std::pair<const void*, int64_t>;

  virtual ~ModelTensor() = default;

  // Equal for two objects that stand for one tensor.
  virtual const void* identity() const = 0;
  virtual Form form() const = 0;
  virtual Tensor value(Access access) const = 0;

  // The rest is for parameters. This throws for a tensor that cannot be one.
  virtual void check_as_parameter(const std::string& given_name) const = 0;
  virtual void report_to(const std::weak_ptr<GradientListener>& /*listener*/) {}
  // Whether this thread is in a backward that will give it a gradient. Asked only before the first
  // gradient of a backward, and after its sync.
  virtual bool awaits_gradient() const { return false; }
  // Starts a sync. Unless the rank has joined, the gradient can be written to afterwards.
  virtual uint8_t prepare_gradient(bool joined) = 0;
  // After one that went well.
  virtual void end_sync() {}
  virtual GradientVersion gradient_version() const = 0;
  // Nothing if it is missing or sparse.
  virtual std::optional<Tensor> gradient(Access access) const = 0;
  // A dense one with any values, for a parameter that has none.
  virtual Tensor make_gradient() = 0;
  // Whether set_gradient could give it other memory, and nobody would notice.
  virtual bool gradient_may_move() const { return false; }
  virtual void set_gradient(const Tensor& /*owning*/) {}
  virtual void make_gradient_dense() {}
  // Owning. It has no entries if the rank has joined or has no gradient.
  virtual Tensor sparse_gradient(int64_t sparse_dimensions, bool joined) const = 0;

  // The reducer's notes. This is the first of its names.
  std::string name;
  bool is_parameter = false;
  // Stays true once it has required grad, so that freezing it by turns moves no buckets.
  bool trained = false;
  Bucket* bucket = nullptr;
  size_t slot = 0;
  // The largest of its elements that has been sampled.
  double magnitude = 0;
  struct {
    // By the clock of Arrivals.
    int64_t latest = 0;
    int64_t latest_gradient = 0;
    int count = 0;
    // A parameter inside two reentrant checkpoints gets two gradients, and an unused one none.
    int expected = 0;
    int shortfalls = 0;
    // Of others, in this backward and before the latest arrival.
    int64_t nccl_calls = 0;
  } arrivals;
};

// Defined in torch/:

std::shared_ptr<ModelTensor> torch_model_tensor(c10::TensorImpl* impl);
// Runs `body` with autograd recording nothing, and outside inference mode.
void without_autograd(const std::function<void()>& body);
// An event in torch's profiler, which lasts until the result has gone. Null if none is recording.
std::shared_ptr<void> record_event(const char* name, std::initializer_list<int64_t> facts = {});

}  // namespace ddpffi
