#include "ddp/bucket.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "tensor/layout.h"
#include "torch/aten.h"

namespace ddpffi {
namespace {

// From about here a copy no longer stays in a core's own cache.
constexpr int64_t kSmallestAlone = 1 << 20;

const at::Tensor& gradient_of(const Bucket::Slot& slot) { return slot.parameter->tensor.grad(); }

bool is_dense_gradient(const at::Tensor& gradient) {
  return gradient.defined() && gradient.layout() == c10::kStrided;
}

}  // namespace

std::vector<std::unique_ptr<Bucket>> Bucket::lay_out(const ModelTensors& parameters,
                                                     int64_t cap_bytes, bool shares_memory) {
  std::vector<std::unique_ptr<Bucket>> buckets;
  std::vector<Bucket*> open;
  for (size_t index = parameters.size(); index-- > 0;) {
    const ModelTensor& parameter = *parameters[index];
    if (!parameter.trained) continue;
    const int64_t count = parameter.tensor.numel();
    const c10::ScalarType dtype = parameter.gradient_type();
    const auto element = static_cast<int64_t>(c10::elementSize(dtype));
    if (shares_memory && parameter.tensor.is_cpu() && count * element >= kSmallestAlone) {
      Bucket& own = *buckets.emplace_back(std::make_unique<Bucket>(parameter));
      own.stands_alone_ = true;
      own.add_slot(index, count);
      continue;
    }
    auto same_kind = std::ranges::find_if(open, [&](const Bucket* bucket) {
      return bucket->dtype_ == dtype && bucket->device_ == parameter.tensor.device();
    });
    if (same_kind == open.end()) same_kind = open.insert(same_kind, nullptr);
    Bucket*& bucket = *same_kind;
    if (bucket == nullptr || (bucket->count_ + count) * element > cap_bytes) {
      bucket = buckets.emplace_back(std::make_unique<Bucket>(parameter)).get();
    }
    bucket->add_slot(index, count);
  }
  // A bucket is full when the gradient of its earliest parameter has come.
  std::ranges::sort(buckets, std::greater(),
                    [](const auto& bucket) { return bucket->slots_.back().parameter_index; });
  return buckets;
}

void Bucket::add_slot(size_t parameter_index, int64_t count) {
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

void Bucket::find_home(Group& group) {
  if (looked_for_home_ || stands_alone_ || on_gpu()) return;
  const size_t size = count_ * element_size();
  home_memory_ = group.allocate_shared(concat("empty(", size, " bytes) for a DDP bucket"), size);
  looked_for_home_ = true;
  if (home_memory_) home_ = tensor_over(home_memory_, size, dtype_, {count_}, {});
}

std::byte* Bucket::address(const at::Tensor& flat, const Slot& slot) const {
  return static_cast<std::byte*>(flat.mutable_data_ptr()) + slot.offset * element_size();
}

// Whether plain copies of bytes can move it to and from the slot.
bool Bucket::fits(const Slot& slot, const at::Tensor& gradient) const {
  return is_dense_gradient(gradient) && gradient.is_cpu() && !on_gpu() &&
         !gradient._is_zerotensor() && gradient.scalar_type() == dtype_ &&
         gradient.numel() == slot.count;
}

bool Bucket::lies_in(const at::Tensor& flat, const Slot& slot, const at::Tensor& gradient) const {
  return fits(slot, gradient) && gradient.is_contiguous() &&
         gradient.const_data_ptr() == address(flat, slot);
}

// Its storage is its own, so that saving one gradient does not save the bucket.
at::Tensor Bucket::open_window(Slot& slot) {
  std::shared_ptr<std::byte> window(address(home_, slot),
                                    [home = home_memory_](std::byte*) mutable { home.reset(); });
  slot.window = window;
  return tensor_over(std::move(window), slot.count * element_size(), dtype_,
                     slot.parameter->tensor.sizes(), {});
}

void Bucket::adopt(size_t index, const at::Tensor& incoming) {
  Slot& slot = slots_[index];
  const at::Tensor& gradient = gradient_of(slot);
  if (!home_.defined() || !slot.window.expired() || !fits(slot, gradient)) return;
  const bool only_ours = gradient.use_count() == 1 && !gradient.requires_grad() &&
                         (gradient.storage().use_count() == 1 ||
                          (is_dense_gradient(incoming) && gradient.is_alias_of(incoming)));
  if (!only_ours || !slot.parameter->tensor.is_contiguous()) return;
  pack(borrow_tensor(gradient, Access::kRead), address(home_, slot));
  slot.parameter->tensor.mutable_grad() = open_window(slot);
}

const at::Tensor& Bucket::spare() {
  if (!spare_.defined()) spare_ = at::empty({count_}, at::TensorOptions(dtype_).device(device_));
  return spare_;
}

at::Tensor Bucket::gather() {
  if (const at::Tensor& gradient = gradient_of(slots_[0]);
      stands_alone_ && fits(slots_[0], gradient) &&
      is_dense(borrow_tensor(gradient, Access::kWrite))) {
    spare_.reset();
    return gradient.variable_data().view({-1});
  }
  const bool home_is_free =
      home_.defined() && std::ranges::all_of(slots_, [&](const Slot& slot) {
        return slot.window.expired() || slot.count == 0 || lies_in(home_, slot, gradient_of(slot));
      });
  if (!home_is_free) return gather_into_spare();
  spare_.reset();
  for (size_t index = 0; index < slots_.size(); ++index) adopt(index);
  gather_into(home_);
  return home_;
}

const at::Tensor& Bucket::gather_into_spare() {
  gather_into(spare());
  return spare_;
}

void Bucket::gather_into(const at::Tensor& flat) {
  for (const Slot& slot : slots_) {
    const at::Tensor& gradient = gradient_of(slot);
    if (fits(slot, gradient)) {
      if (!lies_in(flat, slot, gradient)) {
        pack(borrow_tensor(gradient, Access::kRead), address(flat, slot));
      }
    } else if (is_dense_gradient(gradient) && gradient.numel() == slot.count) {
      flat.narrow(0, slot.offset, slot.count).view(gradient.sizes()).copy_(gradient.detach());
    } else {
      flat.narrow(0, slot.offset, slot.count).zero_();
    }
  }
}

void Bucket::hand_out(size_t index, const at::Tensor& flat) {
  Slot& slot = slots_[index];
  const at::Tensor& parameter = slot.parameter->tensor;
  at::Tensor& gradient = parameter.mutable_grad();
  if (!is_dense_gradient(gradient)) {
    const bool as_window = flat.is_same(home_) && parameter.is_contiguous();
    gradient = as_window ? open_window(slot) : at::empty_like(parameter, dtype_);
  }
  if (lies_in(flat, slot, gradient)) return;
  if (fits(slot, gradient)) {
    unpack(borrow_tensor(gradient, Access::kWrite), address(flat, slot));
  } else {
    gradient.variable_data().copy_(view(flat, index));
  }
}

at::Tensor Bucket::view(const at::Tensor& flat, size_t index) const {
  const Slot& slot = slots_[index];
  return flat.narrow(0, slot.offset, slot.count).view(slot.parameter->tensor.sizes());
}

}  // namespace ddpffi
