#include "torch/aten.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include "torch/dtype.h"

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

}  // namespace

c10::TensorImpl* unwrap_torch_tensor(int32_t kind, void* pointer) {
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
  if (!impl->is_contiguous()) tensor.strides.assign(impl->strides().begin(), impl->strides().end());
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

void keep_alive(Tensor& tensor) {
  if (tensor.impl == nullptr || tensor.owner) return;
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  // The storage too, because the tensor could be given another meanwhile.
  tensor.owner = std::make_shared<std::pair<Pointer, c10::Storage>>(
      Pointer::reclaim_copy(tensor.impl), tensor.impl->unsafe_storage());
}

at::Tensor as_aten(const Tensor& tensor) {
  if (tensor.impl != nullptr) return aten_tensor(tensor.impl);
  const c10::Device device =
      tensor.device_type == DDP_DEVICE_CUDA
          ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(tensor.device_id))
          : c10::Device(c10::kCPU);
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

at::Tensor tensor_over(std::shared_ptr<std::byte> memory, size_t size, c10::ScalarType type,
                       c10::IntArrayRef shape, c10::IntArrayRef strides) {
  using Holder = std::shared_ptr<std::byte>;
  std::byte* data = memory.get();
  c10::DataPtr pointer(
      data, new Holder(std::move(memory)),
      [](void* holder) { delete static_cast<Holder*>(holder); }, c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), size, std::move(pointer));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  if (strides.empty()) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  }
  return tensor;
}

void alias_tensor(const at::Tensor& target, const at::Tensor& source) {
  require(!target.requires_grad(), "the target of an alias must not require grad");
  require(target.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(source.key_set()),
          "the target and the source of an alias must have one layout");
  target.set_data(source);
}

Tensor describe_empty(Dtype dtype, std::span<const int64_t> shape) {
  Tensor wanted = plain_tensor(nullptr, dtype, shape);
  scalar_type_of(dtype);
  return wanted;
}

at::Tensor empty_like(Group& group, const Tensor& wanted) {
  const c10::ScalarType type = scalar_type_of(wanted.dtype);
  const size_t size = wanted.size_in_bytes();
  if (auto memory = group.allocate_shared(concat("empty(", wanted.describe(), ')'), size)) {
    return tensor_over(std::move(memory), size, type, wanted.shape, {});
  }
  try {
    return at::detail::empty_cpu(wanted.shape, type);
  } catch (const c10::Error&) {
    fail(DDP_ERROR_SYSTEM, "out of memory for ", wanted.describe());
  }
}

DdpTensorView OwnedTensor::view() {
  DdpTensorView view{};
  view.aten.kind = DDP_TENSOR_ATEN;
  view.aten.data = &tensor_;
  view.memory.data = tensor_.mutable_data_ptr();
  view.memory.dtype = dtype_of(tensor_.scalar_type());
  view.memory.ndim = static_cast<int32_t>(tensor_.dim());
  view.memory.shape = tensor_.sizes().data();
  view.memory.strides = tensor_.strides().data();
  view.memory.device_type = tensor_.is_cuda() ? DDP_DEVICE_CUDA : DDP_DEVICE_CPU;
  view.memory.device_id = tensor_.is_cuda() ? static_cast<int32_t>(tensor_.get_device()) : 0;
  return view;
}

}  // namespace ddpffi
