#include "ddp/buckets/bucket.h"

#include "tensor/cuda.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

// From about this many bytes, a copy no longer fits in a core's own cache.
constexpr int64_t kSmallestAlone = 1 << 20;
// GPU kernels may assume that a tensor starts at a multiple of this many bytes.
constexpr int64_t kGpuAlignment = 16;

// Copies between a bucket's slots and their gradients. On a GPU that is one batch, as far as their
// forms allow.
class Copies {
 public:
  void add(Tensor to, Tensor from) {
    if (to.count == 0) return;
    const auto is_simple = [](const Tensor& each) {
      return is_dense(each) && !each.intercepts_calls;
    };
    const bool suits_batch = batch_.empty() || (to.dtype == batch_[0].first.dtype &&
                                                from.dtype == batch_[0].second.dtype);
    if (to.gpu() && to.gpu() == from.gpu() && is_simple(to) && is_simple(from) && suits_batch) {
      batch_.emplace_back(std::move(to), std::move(from));
    } else {
      copy_values(to, from);
    }
  }
  void finish() const {
    if (!batch_.empty()) cuda()->copy_batch(batch_);
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> batch_;
};

}  // namespace

std::vector<std::unique_ptr<Bucket>> Bucket::lay_out(const ModelTensors& parameters,
                                                     const std::vector<size_t>& order,
                                                     const Options& options) {
  std::vector<std::unique_ptr<Bucket>> buckets;
  std::vector<Bucket*> open;
  std::vector<size_t> places(parameters.size());
  for (size_t place = 0; const size_t index : order) {
    places[index] = place++;
    const ModelTensor& parameter = *parameters[index];
    if (!parameter.trained) continue;
    const ModelTensor::Form form = parameter.form();
    const int64_t count = form.count;
    const Dtype dtype = form.gradient_dtype;
    const auto element = static_cast<int64_t>(dtype_size(dtype));
    if (options.shares_memory && !form.gpu && count * element >= kSmallestAlone) {
      Bucket& own = *buckets.emplace_back(std::make_unique<Bucket>(dtype, form.gpu, options));
      own.stands_alone_ = true;
      own.add_slot(index, count, false);
      continue;
    }
    auto same_kind = std::ranges::find_if(open, [&](const Bucket* bucket) {
      return bucket->dtype_ == dtype && bucket->gpu_ == form.gpu;
    });
    if (same_kind == open.end()) same_kind = open.insert(same_kind, nullptr);
    Bucket*& bucket = *same_kind;
    if (bucket == nullptr || (bucket->count_ + count) * element > options.cap_bytes) {
      bucket = buckets.emplace_back(std::make_unique<Bucket>(dtype, form.gpu, options)).get();
    }
    bucket->add_slot(index, count, options.may_pad && form.gpu);
  }
  std::ranges::sort(buckets, {}, [&](const auto& bucket) {
    return places[bucket->slots_.back().parameter_index];
  });
  for (int64_t index = 0; const auto& bucket : buckets) bucket->index_ = index++;
  return buckets;
}

void Bucket::add_slot(size_t parameter_index, int64_t count, bool pads) {
  while (pads && count_ * element_size() % kGpuAlignment != 0) ++count_;
  slots_.push_back({parameter_index, count_, count});
  count_ += count;
}

void Bucket::bind(const ModelTensors& parameters) {
  for (size_t index = 0; index < slots_.size(); ++index) {
    ModelTensor* parameter = parameters[slots_[index].parameter_index].get();
    slots_[index].parameter = parameter;
    parameter->bucket = this;
    parameter->slot = index;
  }
}

void Bucket::unbind() {
  for (Slot& slot : slots_) {
    if (slot.parameter != nullptr) std::exchange(slot.parameter, nullptr)->bucket = nullptr;
  }
}

void Bucket::allocate_storage(Group& group) {
  if (has_allocated_ || stands_alone_ || gpu_) return;
  const size_t size = count_ * element_size();
  const auto memory =
      group.allocate_shared(concat("empty(", size, " bytes) for a DDP bucket"), size);
  has_allocated_ = true;
  storage_ = plain_tensor(memory.get(), dtype_, {&count_, 1});
  storage_.owner = memory;
  // Without shared memory, views still save copying the result back.
  if (!memory) storage_ = empty_like(storage_);
}

std::byte* Bucket::address(const Tensor& flat, const Slot& slot) const {
  return flat.data + slot.offset * dtype_size(flat.dtype);
}

// Whether the gradient can be moved to and from the slot by copying bytes.
bool Bucket::fits(const Slot& slot, const Tensor& gradient) const {
  return gradient.gpu() == gpu_ && !gradient.intercepts_calls && gradient.dtype == dtype_ &&
         gradient.count == slot.count;
}

bool Bucket::lies_in(const Tensor& flat, const Slot& slot,
                     const std::optional<Tensor>& gradient) const {
  return gradient && flat.owner && gradient->data == address(flat, slot) && fits(slot, *gradient) &&
         is_dense(*gradient);
}

// Each view has an owner of its own, so that saving one gradient does not save the whole bucket.
void Bucket::make_view(Slot& slot) {
  Tensor view = plain_tensor(address(storage_, slot), dtype_, slot.parameter->form().shape);
  const std::shared_ptr<std::byte> owner(
      view.data, [storage = storage_.owner](std::byte*) mutable { storage.reset(); });
  slot.view = owner;
  view.owner = owner;
  slot.parameter->set_gradient(view);
}

void Bucket::adopt(size_t index) {
  Slot& slot = slots_[index];
  if (!storage_.owner || !slot.view.expired()) return;
  const auto gradient = slot.parameter->gradient(Access::kRead);
  if (!gradient || !fits(slot, *gradient) || !slot.parameter->gradient_may_move() ||
      !slot.parameter->form().is_row_major) {
    return;
  }
  pack(*gradient, address(storage_, slot));
  make_view(slot);
}

bool Bucket::hands_out_scratch() const {
  return gpu_ || (gradient_as_bucket_view_ && !stands_alone_ && !storage_.owner);
}

void Bucket::allocate_scratch(Dtype dtype) {
  if (scratch_.owner && scratch_.dtype == dtype && scratch_.owner != viewed_.owner) return;
  scratch_ = {};
  without_autograd(
      [&] { scratch_ = empty_like(plain_tensor(nullptr, dtype, {&count_, 1}, gpu_)); });
}

const Tensor& Bucket::zeros(Dtype dtype) {
  allocate_scratch(dtype);
  fill_with_zeros(scratch_);
  return scratch_;
}

bool Bucket::can_reduce_views() const {
  return gradient_as_bucket_view_ && viewed_.owner &&
         std::ranges::any_of(slots_, [&](const Slot& slot) {
           return lies_in(viewed_, slot, slot.parameter->gradient(Access::kRead));
         });
}

void Bucket::free_unviewed_memory() {
  if (gradient_as_bucket_view_ && !can_reduce_views()) viewed_ = {};
}

void Bucket::recycle_viewed_memory() {
  // On the CPU, new memory would cost page faults, and each view counts as an owner.
  if (!gpu_ && viewed_.owner.use_count() == 1) scratch_ = viewed_;
  viewed_ = {};
}

std::vector<ModelTensor*> Bucket::copy_to_scratch() {
  std::vector<ModelTensor*> copied;
  Copies copies;
  for (const Slot& slot : slots_) {
    const auto gradient = slot.parameter->gradient(Access::kRead);
    // A parameter that has been resized or converted gets another slot in the sync.
    if (!gradient || gradient->count != slot.count ||
        slot.parameter->form().gradient_dtype != dtype_) {
      fill_with_zeros(slot.in(scratch_));
      continue;
    }
    copied.push_back(slot.parameter);
    if (lies_in(scratch_, slot, gradient)) continue;
    copies.add(part_of(scratch_, slot.offset, gradient->shape), *gradient);
    // The gradient may be freed before this stream has read it.
    if (gradient->gpu()) cuda()->record_stream(*gradient);
  }
  copies.finish();
  return copied;
}

std::vector<ModelTensor*> Bucket::gather_in_scratch(Dtype dtype) {
  const bool has_views = can_reduce_views();
  if (!has_views) recycle_viewed_memory();
  if (has_views && dtype == dtype_) {
    scratch_ = viewed_;
  } else {
    allocate_scratch(dtype);
  }
  return copy_to_scratch();
}

Tensor Bucket::gather(Dtype dtype) {
  if (hands_out_scratch()) {
    gather_in_scratch(dtype);
    return scratch_;
  }
  if (auto gradient = stands_alone_ ? slots_[0].parameter->gradient(Access::kWrite) : std::nullopt;
      gradient && fits(slots_[0], *gradient) && is_dense(*gradient)) {
    scratch_ = {};
    keep_alive(*gradient);
    return part_of(*gradient, 0, {&count_, 1});
  }
  const bool storage_is_free =
      storage_.owner && std::ranges::all_of(slots_, [&](const Slot& slot) {
        return slot.view.expired() || slot.count == 0 ||
               lies_in(storage_, slot, slot.parameter->gradient(Access::kRead));
      });
  if (!storage_is_free) {
    allocate_scratch(dtype_);
    for (const Slot& slot : slots_) slot.parameter->copy_or_zero(slot.in(scratch_));
    return scratch_;
  }
  scratch_ = {};
  for (size_t index = 0; index < slots_.size(); ++index) {
    adopt(index);
    const Slot& slot = slots_[index];
    // A view that still exists is the gradient itself, so it needs no copy.
    if (slot.view.expired()) slot.parameter->copy_or_zero(slot.in(storage_));
  }
  return storage_;
}

std::vector<ModelTensor::GradientVersion> Bucket::snapshot(Dtype dtype) {
  std::vector<ModelTensor::GradientVersion> versions;
  versions.reserve(slots_.size());
  if (!can_reduce_views()) recycle_viewed_memory();
  allocate_scratch(dtype);
  if (gpu_) copy_to_scratch();
  for (const Slot& slot : slots_) {
    versions.push_back(gpu_ ? slot.parameter->gradient_version()
                            : slot.parameter->copy_gradient(slot.in(scratch_)));
  }
  return versions;
}

void Bucket::keep_errors(const std::function<bool(const Slot&)>& was_used) {
  if (feedback_->last.empty()) return;
  for (const Slot& slot : slots_) {
    if (was_used(slot)) continue;
    std::copy_n(feedback_->last.begin() + slot.offset, slot.count,
                feedback_->next.begin() + slot.offset);
  }
  feedback_->last.swap(feedback_->next);
}

void Bucket::write_gradients(const Tensor& flat, const std::function<bool(const Slot&)>& was_used) {
  if (hands_out_scratch()) return hand_out_scratch(flat, was_used);
  for (Slot& slot : slots_) {
    if (was_used(slot)) write_cpu_gradient(slot, flat);
  }
}

Tensor Bucket::gradient_to_write(const Slot& slot) const {
  ModelTensor& parameter = *slot.parameter;
  auto gradient = parameter.gradient(Access::kWrite);
  if (!gradient) gradient = parameter.make_gradient();
  require(gradient->count == slot.count, "the gradient of ", parameter.name, " has ",
          gradient->count, " elements, but its parameter has ", slot.count);
  return *std::move(gradient);
}

void Bucket::write_cpu_gradient(Slot& slot, const Tensor& flat) {
  ModelTensor& parameter = *slot.parameter;
  const auto gradient = parameter.gradient(Access::kWrite);
  if (lies_in(flat, slot, gradient)) return;
  if (!gradient && storage_.owner && flat.owner == storage_.owner &&
      parameter.gradient_may_move() && parameter.form().is_row_major) {
    return make_view(slot);
  }
  copy_values(gradient_to_write(slot), slot.in(flat));
}

void Bucket::hand_out_scratch(Tensor flat, const std::function<bool(const Slot&)>& was_used) {
  // It may have been allocated during backward, on another stream.
  if (gpu_) cuda()->record_stream(flat);
  scratch_ = {};
  std::vector<const Slot*> elsewhere;
  for (const Slot& slot : slots_) {
    if (was_used(slot) && !lies_in(flat, slot, slot.parameter->gradient(Access::kRead))) {
      elsewhere.push_back(&slot);
    }
  }
  // All or none, since one view would keep the memory of the slots that are copied.
  const bool makes_views = std::ranges::all_of(elsewhere, [&](const Slot* slot) {
    const ModelTensor::Form form = slot->parameter->form();
    return form.is_row_major && form.gpu == gpu_ &&
           (!gpu_ || slot->offset * element_size() % kGpuAlignment == 0) &&
           slot->parameter->gradient_may_become_view();
  });
  if (!makes_views) {
    Copies copies;
    for (const Slot* slot : elsewhere) {
      const Tensor gradient = gradient_to_write(*slot);
      copies.add(gradient, part_of(flat, slot->offset, gradient.shape));
    }
    return copies.finish();
  }
  if (flat.dtype != dtype_) {
    // The local gradients go first, to make room.
    for (const Slot* slot : elsewhere) slot->parameter->remove_gradient();
    const Tensor sent =
        std::exchange(flat, empty_like(plain_tensor(nullptr, dtype_, flat.shape, gpu_)));
    copy_values(flat, sent);
  }
  for (const Slot* slot : elsewhere) {
    ModelTensor& parameter = *slot->parameter;
    gpu_ ? parameter.move_gradient_to(flat, slot->offset)
         : parameter.set_gradient(part_of(flat, slot->offset, parameter.form().shape));
  }
  viewed_ = std::move(flat);
}

}  // namespace ddpffi
