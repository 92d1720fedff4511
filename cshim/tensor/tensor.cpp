#include "tensor/tensor.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace ddpffi {
namespace {

constexpr int32_t kMaxDimensions = 64;
// This is larger than any memory, yet sums of such sizes cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 48;
// DLPack's types for memory that the CPU can reach: CUDA's and ROCm's pinned, and CUDA's managed.
constexpr std::array<int32_t, 5> kCpuDeviceTypes = {0, DDP_DEVICE_CPU, 3, 11, 13};

int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product <= kMaxBytes && product >= -kMaxBytes,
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
  require(memory.ndim >= 0 && memory.ndim <= kMaxDimensions, "a tensor's ndim must be 0 to ",
          kMaxDimensions, ", but is ", memory.ndim);
  require(memory.shape != nullptr || memory.ndim == 0, "a tensor's shape is NULL");
  Tensor tensor =
      plain_tensor(memory.data, memory.dtype, {memory.shape, static_cast<size_t>(memory.ndim)});
  require(memory.data != nullptr || tensor.count == 0, "a tensor's data is NULL");
  if (memory.strides != nullptr && tensor.count > 0) set_strides(tensor, memory.strides);
  if (memory.device_type == DDP_DEVICE_CUDA) {
    tensor.device_type = DDP_DEVICE_CUDA;
    tensor.device_id = memory.device_id;
  } else if (std::ranges::count(kCpuDeviceTypes, memory.device_type) == 0) {
    fail(DDP_ERROR_UNSUPPORTED, "tensors of DLPack device type ", memory.device_type,
         " are not supported");
  }
  return tensor;
}

}  // namespace

std::string Tensor::describe() const {
  std::string text = concat(sparse ? "sparse " : "", dtype_name(dtype), '[');
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += concat(axis > 0 ? ", " : "", shape[axis]);
  }
  text += ']';
  return gpu() ? text + " on cuda" : text;
}

Tensor plain_tensor(void* data, Dtype dtype, std::span<const int64_t> shape,
                    std::optional<int32_t> gpu) {
  require_valid_dtype(dtype);
  require(shape.size() <= kMaxDimensions, "a tensor has more than ", kMaxDimensions, " dimensions");
  Tensor tensor;
  tensor.data = static_cast<std::byte*>(data);
  tensor.dtype = dtype;
  tensor.device_type = gpu ? DDP_DEVICE_CUDA : DDP_DEVICE_CPU;
  tensor.device_id = gpu.value_or(0);
  tensor.shape.assign(shape.begin(), shape.end());
  tensor.count = std::ranges::count(shape, 0) > 0 ? 0 : 1;
  for (const int64_t extent : shape) {
    require(extent >= 0, "a tensor's shape has the negative extent ", extent);
    tensor.count = checked_product(tensor.count, extent);
  }
  require_possible_size(tensor);
  return tensor;
}

void require_possible_size(const Tensor& tensor) {
  checked_product(tensor.count, static_cast<int64_t>(dtype_size(tensor.dtype)));
}

c10::TensorImpl* torch_tensor_of(const DdpTensor& descriptor) {
  require(descriptor.kind != DDP_TENSOR_MEMORY, "a torch tensor is needed here, not plain memory");
  require(descriptor.kind == DDP_TENSOR_ATEN || descriptor.kind == DDP_TENSOR_IMPL,
          "unknown tensor kind ", descriptor.kind);
  require_known_flags(descriptor);
  require(descriptor.data != nullptr, "a torch tensor's pointer is NULL");
  return torch_plugin().unwrap_tensor(descriptor.kind, descriptor.data);
}

Tensor borrow_tensor(const DdpTensor& descriptor, Access access) {
  require_known_flags(descriptor);
  // A bad descriptor must be refused before the plug-in is loaded for it.
  c10::TensorImpl* const impl =
      descriptor.kind == DDP_TENSOR_MEMORY ? nullptr : torch_tensor_of(descriptor);
  Tensor tensor =
      impl != nullptr ? torch_plugin().borrow_tensor(impl, access) : borrow_memory(descriptor);
  tensor.read_only = descriptor.flags != 0;
  return tensor;
}

}  // namespace ddpffi
