#include "torch/gpu_collectives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "tensor/layout.h"
#include "torch/aten.h"
#include "torch/compat/backend_calls.h"
#include "torch/dtype.h"

namespace ddpffi {
namespace {

// Writes go past autograd, as those to CPU memory do: a parameter may be written, and a tensor that
// was saved for backward stays valid.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;
using List = std::span<const Tensor>;

constexpr size_t kDefaultBufferSize = 4 << 20;

// NCCL lacks the other dtypes and the bitwise operations, and its MIN and MAX drop NaNs.
bool nccl_reduces(Dtype dtype, int32_t op) {
  const bool sums = op == DDP_SUM || op == DDP_AVG || op == DDP_PREMUL_SUM;
  switch (dtype) {
    case DDP_FLOAT32:
    case DDP_FLOAT64:
      return sums || op == DDP_PRODUCT;
    case DDP_FLOAT16:
    case DDP_BFLOAT16:
    case DDP_COMPLEX64:
    case DDP_COMPLEX128:
      return sums;
    case DDP_INT8:
    case DDP_UINT8:
    case DDP_INT32:
    case DDP_INT64:
      return op == DDP_SUM || op == DDP_PRODUCT || op == DDP_MIN || op == DDP_MAX;
    default:
      return false;
  }
}

bool have_one_count(List tensors) {
  return std::ranges::all_of(tensors, [&](auto& each) { return each.count == tensors[0].count; });
}

// Everything travels as dense bytes on one device.
class BackendCall {
 public:
  BackendCall(c10d::Backend& backend, c10::Device device, const WaitForWork& wait,
              const Request& request)
      : backend_(backend),
        device_(device),
        wait_(wait),
        request_(request),
        outputs_(request.outputs),
        inputs_(request.inputs),
        rank_(backend.getRank()),
        size_(backend.getSize()) {}

  void run() {
    switch (request_.op) {
      case Op::kAllReduce:
      case Op::kAllReduceCoalesced:
        return all_reduce();
      case Op::kReduce:
        return reduce();
      case Op::kBroadcast:
      case Op::kBroadcastCoalesced:
        return broadcast();
      case Op::kAllGather:
      case Op::kAllGatherIntoTensor:
        return all_gather();
      case Op::kReduceScatter:
      case Op::kReduceScatterTensor:
        return reduce_scatter();
      case Op::kGather:
      case Op::kScatter:
      case Op::kAllToAll:
      case Op::kAllToAllSingle:
        return exchange(read(inputs_), sizes_by_rank(inputs_, request_.input_splits));
      case Op::kBarrier:
      case Op::kSend:
      case Op::kRecv:
        fail(DDP_ERROR_INTERNAL, request_.name(), " does not run on NCCL");
    }
  }

 private:
  static at::Tensor bytes_of(const at::Tensor& dense) {
    return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
  }

  at::Tensor new_bytes(List tensors) const {
    size_t size = 0;
    for (const Tensor& tensor : tensors) size += tensor.size_in_bytes();
    return at::empty({static_cast<int64_t>(size)}, at::TensorOptions(at::kByte).device(device_));
  }

  // The values end to end. For one dense tensor, this is its own memory.
  at::Tensor read(List tensors) const {
    std::vector<at::Tensor> parts;
    for (const Tensor& tensor : tensors) {
      if (tensor.count == 0) continue;
      const at::Tensor here = as_aten(tensor).to(device_);
      parts.push_back(bytes_of(here.resolve_conj().resolve_neg().contiguous()));
    }
    if (parts.empty()) return new_bytes({});
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  at::Tensor read_copy(List tensors) const {
    const at::Tensor bytes = read(tensors);
    const auto is_own = [&](const Tensor& tensor) { return tensor.data == bytes.const_data_ptr(); };
    return std::ranges::any_of(tensors, is_own) ? bytes.clone() : bytes;
  }

  // Where the backend can put what write() will take.
  at::Tensor room_for(List tensors) const {
    const auto overlaps = [&](const Tensor& input) { return may_overlap(input, tensors[0]); };
    const bool is_own = tensors.size() == 1 && is_dense(tensors[0]) &&
                        as_aten(tensors[0]).device() == device_ &&
                        std::ranges::none_of(inputs_, overlaps);
    return is_own ? read(tensors) : new_bytes(tensors);
  }

  static void write(List tensors, const at::Tensor& bytes) {
    int64_t offset = 0;
    for (const Tensor& tensor : tensors) {
      if (tensor.count == 0) continue;
      at::Tensor part = bytes.narrow(0, offset, static_cast<int64_t>(tensor.size_in_bytes()));
      offset += part.numel();
      if (part.const_data_ptr() == tensor.data) continue;
      const at::Tensor target = as_aten(tensor);
      if (part.storage_offset() % target.element_size() != 0) part = part.clone();
      target.copy_(part.view(target.scalar_type()).view(target.sizes()));
    }
  }

  // The bytes as numbers that NCCL knows.
  static at::Tensor numbers_in(const at::Tensor& bytes, Dtype dtype) {
    return bytes.view(c10::toRealValueType(scalar_type_of(dtype)));
  }

  bool scales() const {
    return request_.reduce_op == DDP_AVG || request_.reduce_op == DDP_PREMUL_SUM;
  }

  // Before summing, so that a mean of half types does not overflow.
  at::Tensor scaled_numbers_in(const at::Tensor& bytes, Dtype dtype) const {
    at::Tensor numbers = numbers_in(bytes, dtype);
    if (request_.reduce_op == DDP_PREMUL_SUM) numbers.mul_(request_.premul_factor);
    if (request_.reduce_op == DDP_AVG) {
      numbers.div_(request_.divisor != 0 ? request_.divisor : size_);
    }
    return numbers;
  }

  template <class Options>
  Options reducing() const {
    Options options;
    // DdpReduceOp has c10d's numbers.
    options.reduceOp =
        static_cast<c10d::ReduceOp::RedOpType>(scales() ? DDP_SUM : request_.reduce_op);
    return options;
  }

  void all_reduce_bytes(const at::Tensor& bytes, Dtype dtype) {
    std::vector numbers{scaled_numbers_in(bytes, dtype)};
    wait_(*backend_.allreduce(numbers, reducing<c10d::AllreduceOptions>()));
  }

  void all_reduce() {
    std::vector<Tensor> left(outputs_.begin(), outputs_.end());
    while (!left.empty()) {
      const Dtype dtype = left[0].dtype;
      const auto has_dtype = [&](const Tensor& each) { return each.dtype == dtype; };
      std::vector<Tensor> alike;
      std::ranges::copy_if(left, std::back_inserter(alike), has_dtype);
      const at::Tensor bytes = read(alike);
      all_reduce_bytes(bytes, dtype);
      write(alike, bytes);
      std::erase_if(left, has_dtype);
    }
  }

  void reduce() {
    const bool is_root = rank_ == request_.root;
    const at::Tensor bytes = is_root ? read(outputs_) : read_copy(outputs_);
    std::vector numbers{scaled_numbers_in(bytes, outputs_[0].dtype)};
    auto options = reducing<c10d::ReduceOptions>();
    options.rootRank = request_.root;
    wait_(*backend_.reduce(numbers, options));
    if (is_root) write(outputs_, bytes);
  }

  void broadcast() {
    const size_t limit = request_.buffer_size > 0 ? request_.buffer_size : kDefaultBufferSize;
    const bool is_root = rank_ == request_.root;
    c10d::BroadcastOptions options;
    options.rootRank = request_.root;
    for (List left = outputs_; !left.empty();) {
      size_t count = 1;
      for (size_t filled = left[0].size_in_bytes(); count < left.size(); ++count) {
        filled += left[count].size_in_bytes();
        if (filled > limit) break;
      }
      const List batch = left.first(count);
      left = left.subspan(count);
      std::vector bytes{is_root ? read(batch) : room_for(batch)};
      wait_(*backend_.broadcast(bytes, options));
      if (!is_root) write(batch, bytes[0]);
    }
  }

  void all_gather() {
    at::Tensor mine = read(inputs_);
    if (!have_one_count(outputs_)) {
      return exchange(mine.repeat({size_}), std::vector<int64_t>(size_, mine.numel()));
    }
    at::Tensor all = room_for(outputs_);
    wait_(*all_gather_single(backend_, all, mine, c10d::AllgatherOptions()));
    write(outputs_, all);
  }

  void reduce_scatter() {
    const Dtype dtype = inputs_[0].dtype;
    if (!have_one_count(inputs_)) {
      const at::Tensor all = read_copy(inputs_);
      all_reduce_bytes(all, dtype);
      size_t before = 0;
      for (const Tensor& input : inputs_.first(rank_)) before += input.size_in_bytes();
      return write(outputs_, all.slice(0, static_cast<int64_t>(before)));
    }
    const at::Tensor mine = room_for(outputs_);
    at::Tensor output = numbers_in(mine, dtype);
    at::Tensor input = scaled_numbers_in(scales() ? read_copy(inputs_) : read(inputs_), dtype);
    wait_(*reduce_scatter_single(backend_, output, input, reducing<c10d::ReduceScatterOptions>()));
    write(outputs_, mine);
  }

  // How many of the list's bytes belong to each rank.
  std::vector<int64_t> sizes_by_rank(List tensors, const std::vector<int64_t>& splits) const {
    std::vector<int64_t> sizes(size_);
    for (int64_t rank = 0; rank < size_ && !tensors.empty(); ++rank) {
      if (request_.op == Op::kAllToAllSingle) {
        sizes[rank] = split_count(tensors[0], splits, rank, size_);
      } else if (std::ssize(tensors) == size_) {
        sizes[rank] = tensors[rank].count;
      } else if (rank == request_.root) {
        sizes[rank] = tensors[0].count;
      }
      sizes[rank] *= static_cast<int64_t>(dtype_size(tensors[0].dtype));
    }
    return sizes;
  }

  // Gather, scatter and all-to-all differ only in which parts are empty.
  void exchange(at::Tensor sent, std::vector<int64_t> sent_sizes) {
    at::Tensor received = room_for(outputs_);
    std::vector<int64_t> received_sizes = sizes_by_rank(outputs_, request_.output_splits);
    wait_(*all_to_all_single(backend_, received, sent, received_sizes, sent_sizes,
                             c10d::AllToAllOptions()));
    write(outputs_, received);
  }

  c10d::Backend& backend_;
  const c10::Device device_;
  const WaitForWork& wait_;
  const Request& request_;
  const List outputs_;
  const List inputs_;
  const int64_t rank_;
  const int64_t size_;
};

}  // namespace

HostCopy::HostCopy(const Request& original, int64_t rank) : request_(original) {
  const BelowAutograd guard;
  const auto move_to_host = [](Tensor& tensor, bool with_values) {
    const at::Tensor source = as_aten(tensor);
    const at::TensorOptions on_host = source.options().device(at::kCPU);
    at::Tensor copy = with_values ? source.to(on_host, /*non_blocking=*/false, /*copy=*/true)
                                  : at::empty(source.sizes(), on_host);
    tensor = borrow_tensor(copy, Access::kWrite);
    keep_alive(tensor);
    return std::pair(source, copy);
  };
  for (Tensor& input : request_.inputs) move_to_host(input, true);
  const bool outputs_are_read = original.inputs.empty() && original.reduces();
  for (size_t index = 0; index < original.outputs.size(); ++index) {
    const bool written = original.writes(index, rank);
    auto moved = move_to_host(request_.outputs[index], !written || outputs_are_read);
    if (written) written_.push_back(std::move(moved));
  }
}

void HostCopy::write_back() const {
  const BelowAutograd guard;
  for (const auto& [output, copy] : written_) output.copy_(copy);
}

bool suits_nccl(const Request& request) {
  const bool has_replicas =
      (request.op == Op::kAllReduce || request.op == Op::kBroadcast) && request.outputs.size() > 1;
  return !has_replicas && std::ranges::all_of(request.outputs, [&](const Tensor& output) {
    return !output.sparse && (!request.reduces() || nccl_reduces(output.dtype, request.reduce_op));
  });
}

void run_on_backend(c10d::Backend& backend, c10::Device device, const WaitForWork& wait,
                    const Request& request) {
  const BelowAutograd guard;
  BackendCall(backend, device, wait, request).run();
}

}  // namespace ddpffi
