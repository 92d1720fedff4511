// Gradients of one dtype and device, end to end in row-major order, to be reduced in one call.
#pragma once

#include "ddp/model.h"
#include "tensor/owned.h"

namespace ddpffi {

// On shm a bucket's home is shared memory, and each `grad` is made a window on it, so that a step
// copies a gradient once and reduces it in place. Whenever that could show, as when the user kept
// last step's gradient, the bucket copies in and out of spare memory instead.
//
// That copy costs more than it saves if the gradient is large. Such a one is alone in a bucket that
// has no home, and is reduced where autograd put it.
class Bucket {
 public:
  struct Slot {
    // Among the model's parameters.
    size_t parameter_index = 0;
    int64_t offset = 0;
    int64_t count = 0;
    ModelTensor* parameter = nullptr;
    // Expires when the last tensor that looks at this part of the home has gone.
    std::weak_ptr<std::byte> window{};
  };

  // In the order in which they fill, if gradients arrive in `order`, a list of indices.
  static std::vector<std::unique_ptr<Bucket>> lay_out(const ModelTensors& parameters,
                                                      const std::vector<size_t>& order,
                                                      int64_t cap_bytes, bool shares_memory);
  Bucket(Dtype dtype, std::optional<int32_t> gpu) : dtype_(dtype), gpu_(gpu) {}

  const std::vector<Slot>& slots() const { return slots_; }
  int64_t index() const { return index_; }
  // An event in the profiler, with the bucket's index and its size in bytes.
  std::shared_ptr<void> record(const char* name) const {
    return record_event(name, {index_, count_ * static_cast<int64_t>(element_size())});
  }
  std::optional<int32_t> gpu() const { return gpu_; }
  // Links slots and parameters both ways. A bucket is of no use while unbound, but for spare().
  void bind(const ModelTensors& parameters);
  void unbind();

  // Every rank calls. Does nothing the second time.
  void find_home(Group& group);
  // Moves a gradient into the home if nobody could notice.
  void adopt(size_t slot);

  // These return the flat tensor that holds the gradients, with zeros for the missing or sparse.
  Tensor gather();
  const Tensor& gather_into_spare();
  const Tensor& spare();
  // As gather_into_spare, for gradients that may yet change. Returns their versions.
  std::vector<ModelTensor::GradientVersion> snapshot_into_spare();
  // Makes a slot of `flat`, which one of those returned, its parameter's gradient.
  void hand_out(size_t slot, const Tensor& flat);

 private:
  void add_slot(size_t parameter_index, int64_t count);
  size_t element_size() const { return dtype_size(dtype_); }
  std::byte* address(const Tensor& flat, const Slot& slot) const;
  bool fits(const Slot& slot, const Tensor& gradient) const;
  bool lies_in(const Tensor& flat, const Slot& slot, const std::optional<Tensor>& gradient) const;
  void open_window(Slot& slot);
  static void gather_into(const Tensor& flat, const Slot& slot);

  Dtype dtype_;
  std::optional<int32_t> gpu_;
  std::vector<Slot> slots_;
  int64_t count_ = 0;
  int64_t index_ = 0;

  bool stands_alone_ = false;
  bool looked_for_home_ = false;
  // Each has an owner if it is there.
  Tensor home_;
  Tensor spare_;
};

}  // namespace ddpffi
