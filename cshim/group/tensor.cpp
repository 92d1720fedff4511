#include "group/tensor.h"

#include <ATen/core/TensorBase.h>

#include "base/error.h"
#include "group/torch_dtype.h"

namespace ddpffi {
namespace {

constexpr int32_t kMostDimensions = 64;
// Far past any memory, yet sums of such sizes cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 48;

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  require(
      !__builtin_mul_overflow(a, b, &product) && product <= kMostBytes && product >= -kMostBytes,
      "a tensor's shape or strides span more than 2^48 bytes");
  return product;
}

void set_strides(Tensor& tensor, const int64_t* strides) {
  const auto element = static_cast<int64_t>(dtype_size(tensor.dtype));
  bool dense = true;
  int64_t dense_stride = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    if (tensor.shape[axis] == 1) continue;
    checked_product(checked_product(strides[axis], element), tensor.shape[axis]);
    dense = dense && strides[axis] == dense_stride;
    dense_stride *= tensor.shape[axis];
  }
  if (!dense) tensor.strides.assign(strides, strides + tensor.shape.size());
}

void require_known_flags(const DdpTensor& descriptor) {
  require((descriptor.flags & ~DDP_TENSOR_READ_ONLY) == 0, "unknown tensor flags ",
          descriptor.flags);
}

Tensor borrow_memory(const DdpTensor& memory) {
  require(memory.ndim >= 0 && memory.ndim <= kMostDimensions, "a tensor's ndim must be 0 to ",
          kMostDimensions, ", but is ", memory.ndim);
  require(memory.shape != nullptr || memory.ndim == 0, "a tensor's shape is NULL");
  Tensor tensor =
      plain_tensor(memory.data, memory.dtype, {memory.shape, static_cast<size_t>(memory.ndim)});
  require(memory.data != nullptr || tensor.count == 0, "a tensor's data is NULL");
  if (memory.strides != nullptr && tensor.count > 0) set_strides(tensor, memory.strides);
  if (memory.device_type == DDP_DEVICE_CUDA) {
    tensor.device_type = DDP_DEVICE_CUDA;
    tensor.device_id = memory.device_id;
  } else if (memory.device_type != 0 && memory.device_type != DDP_DEVICE_CPU) {
    fail(DDP_ERROR_UNSUPPORTED, "tensors of DLPack device type ", memory.device_type,
         " are not supported");
  }
  return tensor;
}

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

std::string Tensor::describe() const {
  std::string text = concat(sparse ? "sparse " : "", dtype_name(dtype), '[');
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += concat(axis > 0 ? ", " : "", shape[axis]);
  }
  text += ']';
  return device_type == DDP_DEVICE_CUDA ? text + " on cuda" : text;
}

Tensor plain_tensor(void* data, Dtype dtype, std::span<const int64_t> shape) {
  require_valid_dtype(dtype);
  require(shape.size() <= kMostDimensions, "a tensor has more than ", kMostDimensions,
          " dimensions");
  Tensor tensor;
  tensor.data = static_cast<std::byte*>(data);
  tensor.dtype = dtype;
  tensor.shape.assign(shape.begin(), shape.end());
  tensor.count = std::ranges::count(shape, 0) > 0 ? 0 : 1;
  for (const int64_t extent : shape) {
    require(extent >= 0, "a tensor's shape has the negative extent ", extent);
    tensor.count = checked_product(tensor.count, extent);
  }
  checked_product(tensor.count, static_cast<int64_t>(dtype_size(dtype)));
  return tensor;
}

c10::TensorImpl* torch_tensor_of(const DdpTensor& descriptor) {
  require(descriptor.kind != DDP_TENSOR_MEMORY, "a torch tensor is needed here, not plain memory");
  require(descriptor.kind == DDP_TENSOR_ATEN || descriptor.kind == DDP_TENSOR_IMPL,
          "unknown tensor kind ", descriptor.kind);
  require_known_flags(descriptor);
  require(descriptor.data != nullptr, "a torch tensor's pointer is NULL");
  auto* impl = descriptor.kind == DDP_TENSOR_IMPL
                   ? static_cast<c10::TensorImpl*>(descriptor.data)
                   : static_cast<at::TensorBase*>(descriptor.data)->unsafeGetTensorImpl();
  require(impl != c10::UndefinedTensorImpl::singleton(), "a torch tensor is undefined");
  return impl;
}

Tensor borrow_tensor(const DdpTensor& descriptor, Access access) {
  require_known_flags(descriptor);
  Tensor tensor = descriptor.kind == DDP_TENSOR_MEMORY
                      ? borrow_memory(descriptor)
                      : borrow_tensor(torch_tensor_of(descriptor), access);
  tensor.read_only = descriptor.flags != 0;
  return tensor;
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

}  // namespace ddpffi
