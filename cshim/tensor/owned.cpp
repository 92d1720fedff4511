#include "tensor/owned.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/process.h"
#include "tensor/cuda.h"
#include "tensor/floats.h"
#include "tensor/kernels.h"
#include "tensor/layout.h"
#include "tensor/overlap.h"

namespace ddpffi {
namespace {

struct LateViews {};

bool is_cpu_memory(const Tensor& tensor) { return !tensor.gpu() && !tensor.intercepts_calls; }

bool is_dense_floats(const Tensor& tensor) {
  return is_cpu_memory(tensor) && is_common_float(tensor.dtype) && is_dense(tensor);
}

// Through float32, a block at a time.
void convert_floats(const Tensor& to, const Tensor& from) {
  constexpr int64_t kBlock = 2048;
  std::array<float, kBlock> block;
  for (int64_t first = 0; first < to.count; first += kBlock) {
    const auto count = static_cast<size_t>(std::min(kBlock, to.count - first));
    std::byte* source = from.data + first * dtype_size(from.dtype);
    std::byte* target = to.data + first * dtype_size(to.dtype);
    float* floats = from.dtype == DDP_FLOAT32 ? reinterpret_cast<float*>(source)
                    : to.dtype == DDP_FLOAT32 ? reinterpret_cast<float*>(target)
                                              : block.data();
    if (from.dtype == DDP_FLOAT64) {
      std::copy_n(reinterpret_cast<const double*>(source), count, floats);
    } else if (from.dtype != DDP_FLOAT32) {
      vector_kernels().widen(from.dtype, floats, source, count);
    }
    if (to.dtype == DDP_FLOAT64) {
      std::copy_n(floats, count, reinterpret_cast<double*>(target));
    } else if (to.dtype != DDP_FLOAT32) {
      vector_kernels().narrow(to.dtype, target, floats, count);
    }
  }
}

}  // namespace

Tensor empty_like(const Tensor& form) {
  if (form.gpu()) return cuda()->empty_like(form);
  constexpr size_t kLine = 64;
  void* memory = std::aligned_alloc(kLine, (form.size_in_bytes() / kLine + 1) * kLine);
  if (memory == nullptr) fail(DDP_ERROR_SYSTEM, "out of memory for ", form.describe());
  std::shared_ptr<void> owner(memory, std::free);
  Tensor tensor = plain_tensor(memory, form.dtype, form.shape);
  tensor.owner = std::move(owner);
  return tensor;
}

Tensor scalar_of(double value, Dtype dtype) {
  Tensor scalar = empty_like(plain_tensor(nullptr, dtype, {}));
  copy_values(scalar, plain_tensor(&value, DDP_FLOAT64, {}));
  return scalar;
}

Tensor part_of(const Tensor& whole, int64_t offset, std::span<const int64_t> shape) {
  Tensor part =
      plain_tensor(whole.data + offset * dtype_size(whole.dtype), whole.dtype, shape, whole.gpu());
  part.owner = whole.owner;
  return part;
}

void copy_values(const Tensor& to, const Tensor& from) {
  if (to.dtype != from.dtype && is_dense_floats(to) && is_dense_floats(from) &&
      !may_overlap(to, from)) {
    convert_floats(to, from);
  } else if (cuda() != nullptr && (to.gpu() || from.gpu())) {
    cuda()->copy(to, &from);
  } else if (!is_cpu_memory(to) || !is_cpu_memory(from) || to.dtype != from.dtype) {
    torch_plugin("converting these values").copy_tensor(to, &from);
  } else if (!is_dense(to)) {
    unpack(to, from.data);
  } else if (!may_overlap(to, from)) {
    pack(from, to.data);
  } else if (to.data != from.data || !is_dense(from)) {
    unpack(to, Dense(from, Dense::kCopyOfValues).bytes().data());
  }
}

void fill_with_zeros(const Tensor& dense) {
  if (dense.gpu()) return cuda()->copy(dense, nullptr);
  std::fill_n(dense.data, dense.size_in_bytes(), std::byte{0});
}

void scale_values(const Tensor& dense, double factor) {
  if (factor == 1) return;
  if (dense.gpu()) return cuda()->scale(dense, factor);
  const Dtype dtype = real_part(dense.dtype);
  const ReduceKernel kernel = find_kernel(dtype, DDP_PREMUL_SUM);
  if (kernel == nullptr) fail(DDP_ERROR_UNSUPPORTED, "cannot scale ", dense.describe());
  const std::array<const std::byte*, 1> source{dense.data};
  kernel(dense.data, source, dense.size_in_bytes(), {dtype, DDP_PREMUL_SUM, 1, {&factor, 1}});
}

Tensor dense_cpu_copy(const Tensor& tensor) {
  Tensor copy = empty_like(plain_tensor(nullptr, tensor.dtype, tensor.shape));
  copy_values(copy, tensor);
  return copy;
}

OwnedTensor::OwnedTensor(Tensor tensor) : tensor_(std::move(tensor)), strides_(tensor_.strides) {
  if (const TorchPlugin* torch = loaded_torch_plugin) aten_ = torch->share_tensor(tensor_);
  if (!strides_.empty()) return;
  strides_ = Extents(tensor_.shape.size(), 1);
  for (size_t axis = strides_.size(); axis-- > 1;) {
    // An empty tensor's extents may be past any limit, so these may wrap around.
    strides_[axis - 1] = static_cast<int64_t>(static_cast<uint64_t>(strides_[axis]) *
                                              std::max<uint64_t>(tensor_.shape[axis], 1));
  }
}

DdpTensorView OwnedTensor::view() const {
  DdpTensorView view{};
  view.memory.data = tensor_.data;
  view.memory.dtype = tensor_.dtype;
  view.memory.ndim = static_cast<int32_t>(tensor_.shape.size());
  view.memory.shape = tensor_.shape.data();
  view.memory.strides = strides_.data();
  view.memory.device_type = tensor_.device_type;
  view.memory.device_id = tensor_.device_id;
  view.aten = view.memory;
  if (loaded_torch_plugin == nullptr) return view;
  view.aten.kind = DDP_TENSOR_ATEN;
  view.aten.data = aten_.get();
  if (!aten_) {
    const auto lock = ProcessWide<LateViews>::lock();
    if (!late_aten_) late_aten_ = torch_plugin().share_tensor(tensor_);
    view.aten.data = late_aten_.get();
  }
  return view;
}

}  // namespace ddpffi
