#include "collective/runner.h"

#include <algorithm>

#include "base/hash.h"
#include "tensor/layout.h"
#include "tensor/overlap.h"

namespace ddpffi {
namespace {

class Runner {
 public:
  Runner(Transport& transport, Call& call, const Request& request)
      : transport_(transport), call_(call), request_(request) {
    if (request_.reduce_op != DDP_PREMUL_SUM || !request_.reduces()) return;
    // Each rank has its own factor, and the kernels apply them all at full precision.
    factors_.assign(size_, request_.premul_factor);
    const auto places = equal_parts(std::as_writable_bytes(std::span(factors_)), size_);
    transport_.all_gather(call_, places, places[rank_]);
  }

  void run() {
    if (run_in_memory_order()) return;
    switch (request_.op) {
      case Op::kBarrier:
        return transport_.barrier(call_);
      case Op::kAllReduce:
        return all_reduce();
      case Op::kAllReduceCoalesced:
      case Op::kBroadcastCoalesced:
        return run_coalesced();
      case Op::kBroadcast:
        return broadcast();
      case Op::kReduce:
        return reduce();
      default:
        return run_out_of_place();
    }
  }

 private:
  // If all ranks' tensors are permuted alike, as channels-last ones are, a call that treats every
  // element alike needs no copies. The strides go into the signature, so that ranks whose layouts
  // differ try again with copies.
  bool run_in_memory_order() {
    // Below this size, copying costs less than that second attempt would.
    constexpr size_t kSmallest = 64 << 10;
    const Op op = request_.op;
    if (op != Op::kAllReduce && op != Op::kBroadcast && op != Op::kReduce) return false;
    const Tensor& tensor = request_.outputs[0];
    if (tensor.strides.empty() || tensor.size_in_bytes() < kSmallest || !is_permuted(tensor) ||
        request_.outputs.size() > 1 || request_.quantization || call_.agreed || call_.is_retry ||
        !transport_.compares_calls()) {
      return false;
    }
    Hash hash = Hash().add(call_.signature.hash);
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (tensor.shape[axis] > 1) hash.add(tensor.shape[axis]).add(tensor.strides[axis]);
    }
    call_.signature.hash = hash.value();
    const Bytes memory(tensor.data, tensor.size_in_bytes());
    if (op == Op::kAllReduce) transport_.all_reduce(call_, memory, reduction());
    if (op == Op::kBroadcast) transport_.broadcast(call_, memory, request_.root);
    if (op == Op::kReduce) transport_.reduce(call_, memory, request_.root, reduction());
    return true;
  }

  // Copies any input that an output would overwrite, since a transport allows no such overlap.
  void run_out_of_place() {
    SmallVector<Dense, 4> dense_inputs;
    SmallVector<Dense, 4> dense_outputs;
    SmallVector<Bytes, 4> inputs;
    SmallVector<Bytes, 4> outputs;
    for (const Tensor& input : request_.inputs) {
      const bool is_overwritten = std::ranges::any_of(request_.outputs, [&](auto& output) {
        return may_overlap(input, output) && !is_in_place(input, output);
      });
      const Dense::Start start = is_overwritten ? Dense::kCopyOfValues : Dense::kValues;
      inputs.push_back(dense_inputs.emplace_back(input, start).bytes());
    }
    // This rank's own part of an all-gather needs no second copy on its way to a strided output.
    const Tensor* own = request_.op == Op::kAllGather ? &request_.outputs[rank_] : nullptr;
    if (own != nullptr && is_dense(*own)) own = nullptr;
    for (const Tensor& output : request_.outputs) {
      outputs.push_back(&output == own
                            ? inputs[0]
                            : dense_outputs.emplace_back(output, Dense::kAnything).bytes());
    }
    call_transport(outputs, inputs);
    if (own != nullptr) unpack(*own, inputs[0].data());
    for (const Dense& output : dense_outputs) output.write_back();
  }

  void call_transport(BytesList outputs, BytesList inputs) {
    switch (request_.op) {
      case Op::kAllGather:
        return transport_.all_gather(call_, outputs, inputs[0]);
      case Op::kAllGatherIntoTensor:
        return transport_.all_gather(call_, equal_parts(outputs[0], size_), inputs[0]);
      case Op::kGather:
        return transport_.gather(call_, outputs, inputs[0], request_.root);
      case Op::kScatter:
        return transport_.scatter(call_, outputs[0], inputs, request_.root);
      case Op::kReduceScatter:
        return transport_.reduce_scatter(call_, outputs[0], inputs, reduction());
      case Op::kReduceScatterTensor:
        call_.single_tensor = true;
        return transport_.reduce_scatter(call_, outputs[0], equal_parts(inputs[0], size_),
                                         reduction());
      case Op::kAllToAll:
        return transport_.all_to_all(call_, outputs, inputs);
      case Op::kAllToAllSingle:
        return transport_.all_to_all(call_,
                                     split(outputs[0], request_.outputs[0], request_.output_splits),
                                     split(inputs[0], request_.inputs[0], request_.input_splits));
      default:
        fail(DDP_ERROR_INTERNAL, request_.name(), " does not run on a transport");
    }
  }

  // Whether the only overlap is that this rank's own part is already in its place in the output.
  bool is_in_place(const Tensor& input, const Tensor& output) const {
    if (request_.op == Op::kAllToAllSingle || !is_dense(input) || !is_dense(output)) return false;
    if (request_.op == Op::kAllGatherIntoTensor || request_.op == Op::kReduceScatterTensor) {
      const auto& [part, whole] =
          input.count < output.count ? std::tie(input, output) : std::tie(output, input);
      return part.data == whole.data + rank_ * part.size_in_bytes();
    }
    const auto own = [&](const Tensors& list) { return &list[list.size() > 1 ? rank_ : 0]; };
    return input.data == output.data && &input == own(request_.inputs) &&
           &output == own(request_.outputs);
  }

  std::vector<Bytes> split(Bytes whole, const Tensor& tensor,
                           const std::vector<int64_t>& splits) const {
    std::vector<Bytes> parts;
    parts.reserve(size_);
    for (int64_t rank = 0; rank < size_; ++rank) {
      parts.push_back(
          whole.first(split_count(tensor, splits, rank, size_) * dtype_size(tensor.dtype)));
      whole = whole.subspan(parts.back().size());
    }
    return parts;
  }

  Reduction reduction() const { return reduction(request_.any_tensor()->dtype); }
  Reduction reduction(Dtype dtype, int64_t replicas = 1) const {
    return {dtype, static_cast<DdpReduceOp>(request_.reduce_op),
            request_.divisor != 0 ? request_.divisor : size_ * replicas, factors_};
  }

  void all_reduce() {
    const Tensor& tensor = request_.outputs[0];
    if (tensor.sparse) return torch_plugin().all_reduce_sparse(transport_, call_, request_);
    if (request_.outputs.size() > 1) return all_reduce_replicas();
    const Dense dense(tensor, Dense::kValues);
    if (request_.quantization) {
      transport_.all_reduce_quantized(call_, dense.bytes(), reduction(), *request_.quantization);
    } else {
      transport_.all_reduce(call_, dense.bytes(), reduction());
    }
    dense.write_back();
  }

  // Reducing this rank's replicas first would round twice, and break AVG's rule for integers.
  void all_reduce_replicas() {
    const Tensors& replicas = request_.outputs;
    const auto count = std::ssize(replicas);
    const size_t size = replicas[0].size_in_bytes();
    const Scratch everything(size * count * size_);
    const auto of_ranks = equal_parts(everything.bytes(), size_);
    for (int64_t index = 0; index < count; ++index) {
      pack(replicas[index], of_ranks[rank_].data() + index * size);
    }
    transport_.all_gather(call_, of_ranks, of_ranks[rank_]);

    std::vector<const std::byte*> sources;
    std::vector<double> factors;
    for (const Bytes& replica : equal_parts(everything.bytes(), size_ * count)) {
      if (!factors_.empty()) factors.push_back(factors_[sources.size() / count]);
      sources.push_back(replica.data());
    }
    Reduction all = reduction(replicas[0].dtype, count);
    all.factors = factors;
    find_kernel(all.dtype, all.op)(everything.bytes().data(), sources, size, all);
    for (const Tensor& replica : replicas) unpack(replica, everything.bytes().data());
  }

  void reduce() {
    const Dense dense(request_.outputs[0], Dense::kValues);
    transport_.reduce(call_, dense.bytes(), request_.root, reduction());
    if (rank_ == request_.root) dense.write_back();
  }

  void broadcast() {
    const Tensors& replicas = request_.outputs;
    const Tensor& first = replicas[request_.root_tensor];
    const bool shares_memory = std::ranges::any_of(replicas, [&](const Tensor& other) {
      return &other != &first && may_overlap(other, first);
    });
    const Dense::Start start = rank_ == request_.root ? Dense::kValues : Dense::kAnything;
    const Dense dense(first, shares_memory ? Dense::kCopyOfValues : start);
    transport_.broadcast(call_, dense.bytes(), request_.root);
    if (rank_ != request_.root) dense.write_back();
    for (const Tensor& replica : replicas) {
      if (&replica != &first) unpack(replica, dense.bytes().data());
    }
  }

  void run_coalesced() {
    if (request_.outputs.empty()) transport_.barrier(call_);
    const bool reads = request_.reduces() || rank_ == request_.root;
    for (const auto& batch : request_.batches()) {
      const bool in_place = batch.size() == 1 && is_dense(batch[0]);
      size_t size = 0;
      for (const Tensor& tensor : batch) size += tensor.size_in_bytes();
      const Scratch buffer(in_place ? 0 : size);
      const Bytes bytes = in_place ? Bytes(batch[0].data, size) : buffer.bytes();
      const auto copy_each = [&](auto copy) {
        std::byte* next = bytes.data();
        for (const Tensor& tensor : batch) {
          copy(tensor, next);
          next += tensor.size_in_bytes();
        }
      };
      if (reads && !in_place) copy_each(pack);
      if (request_.reduces()) {
        transport_.all_reduce(call_, bytes, reduction(batch[0].dtype));
      } else {
        transport_.broadcast(call_, bytes, request_.root);
      }
      if (request_.writes(0, rank_) && !in_place) copy_each(unpack);
    }
  }

  Transport& transport_;
  Call& call_;
  const Request& request_;
  const int64_t rank_ = transport_.team().rank();
  const int64_t size_ = transport_.team().size();
  std::vector<double> factors_;
};

}  // namespace

void run_collective(Transport& transport, Call& call, const Request& request) {
  Runner(transport, call, request).run();
}

}  // namespace ddpffi
