#include "gpu/nccl_steps.h"

#include <algorithm>

#include "tensor/layout.h"
#include "tensor/overlap.h"
#include "tensor/owned.h"

namespace ddpffi {
namespace {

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

// A list of tensors travels as their values end to end, in the memory of one GPU.
class NcclSteps {
 public:
  NcclSteps(const NcclContext& context, const Request& request, std::vector<Tensor>& held)
      : context_(context), request_(request), held_(held) {}

  void queue() {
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
  using List = std::span<const Tensor>;

  static bool have_one_count(List tensors) {
    return std::ranges::count(tensors, tensors[0].count, &Tensor::count) == std::ssize(tensors);
  }

  // Calls `visit` with each tensor that has elements, and its offset. Returns where they end.
  template <class Visit>
  static size_t lay_out(List tensors, const Visit& visit) {
    size_t end = 0;
    for (const Tensor& tensor : tensors) {
      if (tensor.count == 0) continue;
      const size_t element = dtype_size(tensor.dtype);
      const size_t offset = (end + element - 1) / element * element;
      visit(tensor, offset);
      end = offset + tensor.size_in_bytes();
    }
    return end;
  }

  static size_t size_of(List tensors) {
    return lay_out(tensors, [](const Tensor&, size_t) {});
  }

  Tensor view(std::byte* data, Dtype dtype, std::span<const int64_t> shape) const {
    return plain_tensor(data, dtype, shape, context_.device);
  }

  bool is_one_block(List tensors) const {
    return tensors.size() == 1 && is_dense(tensors[0]) && tensors[0].device_id == context_.device;
  }

  Bytes allocate_for(List tensors) { return allocate(size_of(tensors)); }

  Bytes allocate(size_t size) {
    const Tensor form = view(nullptr, DDP_UINT8, std::array{static_cast<int64_t>(size)});
    return {held_.emplace_back(cuda()->empty_like(form)).data, size};
  }

  Bytes read_copy(List tensors) {
    const Bytes buffer = allocate_for(tensors);
    lay_out(tensors, [&](const Tensor& tensor, size_t offset) {
      cuda()->copy(view(&buffer[offset], tensor.dtype, tensor.shape), &tensor);
    });
    return buffer;
  }

  Bytes read(List tensors) {
    return is_one_block(tensors) ? Bytes(tensors[0].data, size_of(tensors)) : read_copy(tensors);
  }

  // Returns memory for NCCL's output, which write() then copies to the tensors if need be.
  Bytes destination_for(List tensors) {
    const auto overlaps = [&](const Tensor& input) { return may_overlap(input, tensors[0]); };
    return is_one_block(tensors) && std::ranges::none_of(inputs_, overlaps) ? read(tensors)
                                                                            : allocate_for(tensors);
  }

  void write(List tensors, Bytes bytes) const {
    lay_out(tensors, [&](const Tensor& tensor, size_t offset) {
      if (&bytes[offset] == tensor.data) return;
      const Tensor values = view(&bytes[offset], tensor.dtype, tensor.shape);
      cuda()->copy(tensor, &values);
    });
  }

  // NCCL multiplies for free, but by a factor of the values' dtype.
  bool scales_input(Dtype dtype) const {
    return request_.reduce_op == DDP_PREMUL_SUM && dtype_size(dtype) == 2 &&
           !request_.may_round_factor;
  }

  // Only requests that go through CPU memory have a divisor of their own.
  int64_t divisor() const { return request_.reduce_op == DDP_AVG ? context_.size : 1; }

  Tensor numbers_in(Bytes bytes, Dtype dtype) const {
    const auto count = static_cast<int64_t>(bytes.size() / dtype_size(dtype));
    return view(bytes.data(), dtype, {&count, 1});
  }

  // A mean of float16 is taken in float32. Dividing first would lose small values, and dividing
  // last could overflow.
  void issue_reduction(NcclCall::Kind kind, Bytes input, Bytes output, Dtype dtype) {
    if (dtype != DDP_FLOAT16 || divisor() == 1 || input.empty()) {
      return scale_and_issue(kind, input, output, dtype);
    }
    const Bytes wide_input = allocate(2 * input.size());
    const Bytes wide_output =
        output.data() == input.data() ? wide_input : allocate(2 * output.size());
    copy_values(numbers_in(wide_input, DDP_FLOAT32), numbers_in(input, dtype));
    scale_and_issue(kind, wide_input, wide_output, DDP_FLOAT32);
    copy_values(numbers_in(output, dtype), numbers_in(wide_output, DDP_FLOAT32));
  }

  void scale_and_issue(NcclCall::Kind kind, Bytes input, Bytes output, Dtype dtype) const {
    const Dtype number = real_part(dtype);
    auto op = static_cast<DdpReduceOp>(request_.reduce_op);
    const double factor =
        op == DDP_PREMUL_SUM ? request_.premul_factor : 1 / static_cast<double>(divisor());
    if (op == DDP_AVG) op = DDP_PREMUL_SUM;
    if (scales_input(dtype) && !input.empty()) scale_values(numbers_in(input, number), factor);
    // For one rank, NCCL runs no kernel for a plain sum.
    if (scales_input(dtype) || (op == DDP_PREMUL_SUM && context_.size == 1 && factor == 1)) {
      op = DDP_SUM;
    }
    context_.issue({kind, input.data(), output.data(), output.size() / dtype_size(number), number,
                    op, static_cast<int32_t>(request_.root), factor});
  }

  void all_reduce() {
    const auto batches = request_.batches();
    std::vector<Bytes> values(batches.size());
    std::ranges::transform(batches, values.begin(), [&](List batch) { return read(batch); });
    for (size_t index = 0; const List batch : batches) {
      const Bytes bytes = values[index++];
      issue_reduction(NcclCall::kAllReduce, bytes, bytes, batch[0].dtype);
      write(batch, bytes);
    }
  }

  void reduce() {
    const bool is_root = context_.rank == request_.root;
    const Bytes bytes = is_root ? read(outputs_) : read_copy(outputs_);
    issue_reduction(NcclCall::kReduce, bytes, bytes, outputs_[0].dtype);
    if (is_root) write(outputs_, bytes);
  }

  void broadcast() {
    const bool is_root = context_.rank == request_.root;
    for (const List batch : request_.batches()) {
      const Bytes bytes = is_root ? read(batch) : destination_for(batch);
      context_.issue({.kind = NcclCall::kBroadcast,
                      .input = bytes.data(),
                      .output = bytes.data(),
                      .count = bytes.size(),
                      .root = static_cast<int32_t>(request_.root)});
      if (!is_root) write(batch, bytes);
    }
  }

  void all_gather() {
    if (!have_one_count(outputs_)) {
      const std::vector for_each_rank(context_.size, inputs_[0]);
      return exchange(read_copy(for_each_rank), std::vector(context_.size, size_of(inputs_)));
    }
    const Bytes mine = read(inputs_);
    const Bytes all = destination_for(outputs_);
    context_.issue({NcclCall::kAllGather, mine.data(), all.data(), mine.size()});
    write(outputs_, all);
  }

  void reduce_scatter() {
    const Dtype dtype = inputs_[0].dtype;
    if (!have_one_count(inputs_)) {
      const Bytes all = read_copy(inputs_);
      issue_reduction(NcclCall::kAllReduce, all, all, dtype);
      return write(outputs_, all.subspan(size_of(inputs_.first(context_.rank))));
    }
    const Bytes mine = destination_for(outputs_);
    issue_reduction(NcclCall::kReduceScatter,
                    scales_input(dtype) ? read_copy(inputs_) : read(inputs_), mine, dtype);
    write(outputs_, mine);
  }

  // How many of the list's bytes belong to each rank.
  std::vector<size_t> sizes_by_rank(List tensors, const std::vector<int64_t>& splits) const {
    std::vector<size_t> sizes(context_.size);
    for (int64_t rank = 0; rank < context_.size && !tensors.empty(); ++rank) {
      if (request_.op == Op::kAllToAllSingle) {
        sizes[rank] = split_count(tensors[0], splits, rank, context_.size);
      } else if (std::ssize(tensors) == context_.size) {
        sizes[rank] = tensors[rank].count;
      } else if (rank == request_.root) {
        sizes[rank] = tensors[0].count;
      }
      sizes[rank] *= dtype_size(tensors[0].dtype);
    }
    return sizes;
  }

  // Gather, scatter and all-to-all differ only in which parts are empty.
  void exchange(Bytes sent, std::vector<size_t> sent_sizes) {
    const Bytes received = destination_for(outputs_);
    context_.issue({.kind = NcclCall::kExchange,
                    .input = sent.data(),
                    .output = received.data(),
                    .sent = std::move(sent_sizes),
                    .received = sizes_by_rank(outputs_, request_.output_splits)});
    write(outputs_, received);
  }

  const NcclContext& context_;
  const Request& request_;
  const List outputs_{request_.outputs};
  const List inputs_{request_.inputs};
  std::vector<Tensor>& held_;
};

}  // namespace

bool suits_nccl(const Request& request) {
  const bool has_replicas =
      (request.op == Op::kAllReduce || request.op == Op::kBroadcast) && request.outputs.size() > 1;
  return request.op != Op::kBarrier && !is_point_to_point(request.op) && !has_replicas &&
         std::ranges::all_of(request.outputs, [&](const Tensor& output) {
           return !output.sparse &&
                  (!request.reduces() || nccl_reduces(output.dtype, request.reduce_op));
         });
}

void queue_on_nccl(const NcclContext& context, const Request& request, std::vector<Tensor>& held) {
  NcclSteps(context, request, held).queue();
}

}  // namespace ddpffi
