// A tensor argument, reduced to what collectives need to know.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/small_vector.h"
#include "ddpffi.h"
#include "loader/torch_plugin.h"
#include "tensor/dtype.h"

namespace ddpffi {

using Extents = SmallVector<int64_t, 5>;

struct Tensor {
  std::byte* data = nullptr;
  Dtype dtype = DDP_UINT8;
  Extents shape;
  // In elements. Empty if the tensor is row-major with no gaps.
  Extents strides;
  int64_t count = 0;

  DdpDeviceType device_type = DDP_DEVICE_CPU;
  int32_t device_id = 0;
  bool read_only = false;
  // Torch's lazy views: the values are the conjugates or negatives of what is stored.
  bool conjugated = false;
  bool negated = false;
  // Sparse COO, which has no `data`.
  bool sparse = false;
  // How many of its dimensions the indices cover.
  uint8_t sparse_dimensions = 0;
  // A subclass with __torch_dispatch__, which may have no `data` either.
  bool intercepts_calls = false;

  // The torch tensor, if it is one. Borrowed, unless `owner` holds it.
  c10::TensorImpl* impl = nullptr;
  std::shared_ptr<void> owner;

  size_t size_in_bytes() const { return static_cast<size_t>(count) * dtype_size(dtype); }
  std::optional<int32_t> gpu() const {
    return device_type == DDP_DEVICE_CUDA ? std::optional(device_id) : std::nullopt;
  }
  // "float32[100, 8]"
  std::string describe() const;
};

using Tensors = SmallVector<Tensor, 1>;

enum class Access : uint8_t { kRead, kWrite };

// Checks a descriptor from the ABI.
Tensor borrow_tensor(const DdpTensor& descriptor, Access access);
// The torch tensor that a descriptor names. Refuses plain memory.
c10::TensorImpl* torch_tensor_of(const DdpTensor& descriptor);
// Dense memory, of that GPU or else of the CPU.
Tensor plain_tensor(void* data, Dtype dtype, std::span<const int64_t> shape,
                    std::optional<int32_t> gpu = {});

// Refuses a tensor whose elements would take more than 2^48 bytes, as an expanded one's can.
void require_possible_size(const Tensor& tensor);

// Makes a torch tensor and its memory last as long as `tensor`. It may take Python's lock.
inline void keep_alive(Tensor& tensor) {
  if (tensor.impl != nullptr && !tensor.owner) {
    tensor.owner = torch_plugin().reference_tensor(tensor.impl);
  }
}

}  // namespace ddpffi
