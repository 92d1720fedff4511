#include "plugins/torch/tensor/aten.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include "plugins/torch/tensor/dtype.h"

namespace ddpffi {
namespace {

// A storage can be missing, or have been shrunk under its tensor.
bool has_memory(const c10::TensorImpl& impl) {
  const c10::Storage& storage = impl.unsafe_storage();
  if (!storage || storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() == nullptr) {
    return false;
  }
  int64_t last = impl.storage_offset();
  const c10::IntArrayRef strides = impl.strides();
  for (size_t axis = 0; const int64_t extent : impl.sizes()) last += (extent - 1) * strides[axis++];
  return static_cast<size_t>(last + 1) * impl.itemsize() <= storage.nbytes();
}

c10::Device torch_device_of(const Tensor& tensor) {
  if (!tensor.gpu()) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(tensor.device_id)};
}

}  // namespace

c10::TensorImpl* unwrap_tensor(int32_t kind, void* pointer) {
  auto* impl = kind == DDP_TENSOR_IMPL
                   ? static_cast<c10::TensorImpl*>(pointer)
                   : static_cast<at::TensorBase*>(pointer)->unsafeGetTensorImpl();
  require(impl != c10::UndefinedTensorImpl::singleton(), "a torch tensor is undefined");
  return impl;
}

Tensor borrow_tensor(c10::TensorImpl* impl, Access access) {
  Tensor tensor;
  tensor.impl = impl;
  tensor.intercepts_calls = impl->is_python_dispatch();
  if (impl->is_nested() || impl->is_quantized()) {
    fail(DDP_ERROR_UNSUPPORTED, "nested and quantized tensors are not supported");
  }
  tensor.dtype = dtype_of(impl->dtype().toScalarType());
  tensor.shape.assign(impl->sizes().begin(), impl->sizes().end());
  tensor.count = impl->numel();
  if (impl->is_cuda()) {
    tensor.device_type = DDP_DEVICE_CUDA;
    tensor.device_id = static_cast<uint8_t>(impl->device().index());
  } else if (!impl->is_cpu() && !tensor.intercepts_calls) {
    fail(DDP_ERROR_UNSUPPORTED, "tensors on the device ", impl->device().str(),
         " are not supported");
  }
  if (impl->is_sparse()) {
    tensor.sparse = true;
    tensor.sparse_dimensions = static_cast<uint8_t>(aten_tensor(impl).sparse_dim());
    return tensor;
  }
  if (impl->layout() != c10::kStrided) {
    fail(DDP_ERROR_UNSUPPORTED, "tensors of layout ", impl->layout(), " are not supported");
  }
  if (!impl->is_contiguous()) {
    require_possible_size(tensor);
    tensor.strides.assign(impl->strides().begin(), impl->strides().end());
  }
  tensor.conjugated = impl->is_conj();
  tensor.negated = impl->is_neg();
  if (tensor.count == 0) return tensor;

  if (!has_memory(*impl)) {
    // A subclass may hold its values elsewhere, and deal with the call itself.
    require(tensor.intercepts_calls, "a tensor has no memory for its elements");
    return tensor;
  }
  // Asking for mutable data gives a copy-on-write tensor its own memory.
  tensor.data = static_cast<std::byte*>(access == Access::kWrite ? impl->mutable_data()
                                                                 : const_cast<void*>(impl->data()));
  return tensor;
}

std::shared_ptr<void> reference_tensor(c10::TensorImpl* impl) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  // Hold the storage too, because the tensor may be given another one meanwhile.
  return std::make_shared<std::pair<Pointer, c10::Storage>>(Pointer::reclaim_copy(impl),
                                                            impl->unsafe_storage());
}

at::Tensor as_aten(const Tensor& tensor) {
  if (tensor.impl != nullptr) return aten_tensor(tensor.impl);
  const c10::Device device = torch_device_of(tensor);
  auto maker = at::for_blob(tensor.data, tensor.shape);
  maker.options(at::TensorOptions(scalar_type_of(tensor.dtype)).device(device));
  maker.target_device(device);
  if (!tensor.strides.empty()) {
    if (std::ranges::any_of(tensor.strides, [](int64_t stride) { return stride < 0; })) {
      fail(DDP_ERROR_UNSUPPORTED, "torch cannot describe memory with negative strides");
    }
    maker.strides(tensor.strides);
  }
  return maker.make_tensor();
}

at::Tensor shared_aten(const Tensor& tensor) {
  if (tensor.impl != nullptr || !tensor.strides.empty()) return as_aten(tensor);
  using Holder = std::shared_ptr<void>;
  const c10::Device device = torch_device_of(tensor);
  c10::DataPtr pointer(
      tensor.data, new Holder(tensor.owner),
      [](void* holder) { delete static_cast<Holder*>(holder); }, device);
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.size_in_bytes(), std::move(pointer),
                       device.is_cpu() ? c10::GetCPUAllocator() : nullptr, device.is_cpu());
  at::Tensor shared = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage),
      c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(scalar_type_of(tensor.dtype)));
  shared.unsafeGetTensorImpl()->set_sizes_contiguous({tensor.shape.data(), tensor.shape.size()});
  return shared;
}

Tensor hold_tensor(const at::Tensor& tensor) {
  Tensor held = borrow_tensor(tensor, Access::kWrite);
  keep_alive(held);
  return held;
}

std::shared_ptr<void> share_tensor(const Tensor& tensor) {
  return std::make_shared<at::Tensor>(shared_aten(tensor));
}

void copy_tensor(const Tensor& to, const Tensor* from) {
  const c10::AutoGradMode no_grad(false);
  // variable_data() keeps autograd from counting this as a change.
  const at::Tensor target = as_aten(to).variable_data();
  if (from == nullptr) {
    target.zero_();
  } else if (const at::Tensor source = as_aten(*from); target.is_contiguous()) {
    target.view(source.sizes()).copy_(source);
  } else {
    target.copy_(source.view(target.sizes()));
  }
}

void alias_tensor(c10::TensorImpl* target, c10::TensorImpl* source) {
  require(!target->requires_grad(), "the target of an alias must not require grad");
  require(target->has_compatible_shallow_copy_type(source->key_set()),
          "the target and the source of an alias must have one layout");
  aten_tensor(target).set_data(aten_tensor(source));
}

}  // namespace ddpffi
