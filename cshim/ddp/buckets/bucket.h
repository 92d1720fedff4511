// Gradients of one dtype and device, end to end in row-major order, to be reduced in one call.
#pragma once

#include "ddp/model.h"

namespace ddpffi {

// On shm a bucket's storage is shared memory, and each `grad` is made a view of it, so that a step
// copies a gradient once and reduces it in place. If the program could notice that, as when it has
// kept the last step's gradient, the bucket copies in and out of scratch memory instead.
//
// For a large gradient even one copy costs more than it saves. Such a gradient is alone in a bucket
// without storage, and is reduced where autograd put it.
//
// On a GPU the gradients are copied to scratch memory in one batch. After the reduction they become
// views of it. If any may not move, all are copied back in a second batch, and it is freed. With
// `gradient_as_bucket_view`, a bucket on the CPU that has no storage does the same, and gradients
// that are still views in the next step are reduced in place.
class Bucket {
 public:
  struct Options {
    int64_t cap_bytes;
    bool shares_memory;
    // Buckets on a GPU may have gaps between their slots.
    bool may_pad;
    bool gradient_as_bucket_view;
  };
  struct Slot {
    Tensor in(const Tensor& flat) const { return part_of(flat, offset, {&count, 1}); }

    // An index into the model's parameters.
    size_t parameter_index = 0;
    int64_t offset = 0;
    int64_t count = 0;
    ModelTensor* parameter = nullptr;
    // Expires when the last tensor that views this part of the storage is destroyed.
    std::weak_ptr<std::byte> view{};
  };

  // Returns the buckets in the order in which they fill if gradients arrive in `order`.
  static std::vector<std::unique_ptr<Bucket>> lay_out(const ModelTensors& parameters,
                                                      const std::vector<size_t>& order,
                                                      const Options& options);
  Bucket(Dtype dtype, std::optional<int32_t> gpu, const Options& options)
      : dtype_(dtype), gpu_(gpu), gradient_as_bucket_view_(options.gradient_as_bucket_view) {}

  const std::vector<Slot>& slots() const { return slots_; }
  int64_t index() const { return index_; }
  // An event in the profiler, with the bucket's index and its size in bytes.
  std::shared_ptr<void> record(const char* name) const {
    return record_event(name, {index_, count_ * static_cast<int64_t>(element_size())});
  }
  Dtype dtype() const { return dtype_; }
  std::optional<int32_t> gpu() const { return gpu_; }
  // Links slots and parameters both ways. An unbound bucket has only zeros() and scratch().
  void bind(const ModelTensors& parameters);
  void unbind();

  // Every rank calls. Does nothing the second time.
  void allocate_storage(Group& group);
  // Moves a gradient into the storage, if the program cannot notice that.
  void adopt(size_t slot);
  // Call when a gradient accumulates, since the bucket then needs no memory for a while.
  void free_unviewed_memory();

  // These three return or fill a flat tensor of `dtype`, which on the CPU must be the bucket's.
  // This one holds the gradients, with zeros for missing or sparse ones, and may be their memory.
  Tensor gather(Dtype dtype);
  const Tensor& zeros(Dtype dtype);
  // Copies the gradients, which may still change, into scratch(). Returns their versions.
  std::vector<ModelTensor::GradientVersion> snapshot(Dtype dtype);
  const Tensor& scratch() const { return scratch_; }
  // Puts the gradients in scratch(), which may be their memory. Returns the parameters that had one
  // of the slot's size and dtype. The other slots get zeros.
  std::vector<ModelTensor*> gather_in_scratch(Dtype dtype);
  // Makes the slots of `flat`, which came from gather() or scratch(), their parameters' gradients.
  // It leaves out those for which `was_used` is false. scratch() may be gone afterwards.
  void write_gradients(const Tensor& flat, const std::function<bool(const Slot&)>& was_used);

  // For the hooks that quantize. An all-reduce whose result is not used leaves no trace in it,
  // since its errors count only after keep_errors().
  const std::shared_ptr<ErrorFeedback>& feedback() const { return feedback_; }
  // The slots for which `was_used` is false keep their earlier errors.
  void keep_errors(const std::function<bool(const Slot&)>& was_used);
  void forget_errors() { feedback_ = std::make_shared<ErrorFeedback>(); }

 private:
  void add_slot(size_t parameter_index, int64_t count, bool pads);
  size_t element_size() const { return dtype_size(dtype_); }
  std::byte* address(const Tensor& flat, const Slot& slot) const;
  bool fits(const Slot& slot, const Tensor& gradient) const;
  bool lies_in(const Tensor& flat, const Slot& slot, const std::optional<Tensor>& gradient) const;
  void make_view(Slot& slot);
  bool hands_out_scratch() const;
  void allocate_scratch(Dtype dtype);
  bool can_reduce_views() const;
  void recycle_viewed_memory();
  std::vector<ModelTensor*> copy_to_scratch();
  Tensor gradient_to_write(const Slot& slot) const;
  void write_cpu_gradient(Slot& slot, const Tensor& flat);
  void hand_out_scratch(Tensor flat, const std::function<bool(const Slot&)>& was_used);

  Dtype dtype_;
  std::optional<int32_t> gpu_;
  bool gradient_as_bucket_view_;
  std::vector<Slot> slots_;
  int64_t count_ = 0;
  int64_t index_ = 0;

  bool stands_alone_ = false;
  bool has_allocated_ = false;
  // Each of these has an owner only while it is allocated.
  Tensor storage_;
  Tensor scratch_;
  // Earlier scratch memory, which gradients view. It is freed just before the next is allocated, so
  // that the room is there even if the GPU is otherwise full.
  Tensor viewed_;
  std::shared_ptr<ErrorFeedback> feedback_ = std::make_shared<ErrorFeedback>();
};

}  // namespace ddpffi
