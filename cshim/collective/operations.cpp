#include "collective/operations.h"

#include <algorithm>

#include "collective/sparse.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

constexpr size_t kDefaultBufferSize = 4 << 20;

// A list of tensors as dense bytes.
class DenseList {
 public:
  void add(const Tensor& tensor, Dense::Start start) {
    bytes_.push_back(parts_.emplace_back(tensor, start).bytes());
  }
  BytesList bytes() const { return bytes_; }
  Bytes only() const { return bytes_[0]; }
  void write_back() const {
    for (const Dense& part : parts_) part.write_back();
  }

 private:
  SmallVector<Dense, 4> parts_;
  SmallVector<Bytes, 4> bytes_;
};

class Collective {
 public:
  Collective(Transport& transport, Call& call, const Request& request)
      : transport_(transport),
        call_(call),
        request_(request),
        rank_(call.watch.mesh().rank()),
        size_(call.watch.mesh().size()) {}

  void run() {
    if (request_.reduces() && request_.reduce_op == DDP_PREMUL_SUM) gather_factors();
    switch (request_.op) {
      case Op::kBarrier:
        return transport_.barrier(call_);
      case Op::kAllReduce:
        if (request_.outputs[0].sparse) return all_reduce_sparse(transport_, call_, request_);
        if (request_.outputs.size() > 1) return all_reduce_replicas();
        [[fallthrough]];
      case Op::kReduce:
        return reduce();
      case Op::kBroadcast:
        return broadcast();
      case Op::kAllReduceCoalesced:
      case Op::kBroadcastCoalesced:
        return run_coalesced();
      default:
        return run_out_of_place();
    }
  }

 private:
  Reduction reduction(Dtype dtype, int64_t replicas = 1) const {
    return {dtype, static_cast<DdpReduceOp>(request_.reduce_op),
            request_.divisor != 0 ? request_.divisor : size_ * replicas, factors_};
  }

  // Each rank has its own factor, and the kernels apply them all at full precision.
  void gather_factors() {
    factors_.assign(size_, request_.premul_factor);
    const auto parts = equal_parts(std::as_writable_bytes(std::span(factors_)), size_);
    transport_.all_gather(call_, parts, parts[rank_]);
  }

  void reduce() {
    const Tensor& tensor = request_.outputs[0];
    const Dense dense(tensor, Dense::kValues);
    if (request_.op == Op::kAllReduce) {
      transport_.all_reduce(call_, dense.bytes(), reduction(tensor.dtype));
    } else {
      transport_.reduce(call_, dense.bytes(), request_.root, reduction(tensor.dtype));
    }
    if (request_.writes(0, rank_)) dense.write_back();
  }

  // Reducing the local ones first would round twice, and break AVG's rule for integers.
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

  // A reduction reads all its tensors before it writes any, in case they overlap, and so has one
  // batch for each dtype. A broadcast packs neighbours of any dtype until its buffer is full.
  std::vector<std::vector<const Tensor*>> batches() const {
    const size_t limit = request_.buffer_size > 0 ? request_.buffer_size : kDefaultBufferSize;
    std::vector<std::vector<const Tensor*>> batches;
    size_t filled = 0;
    for (const Tensor& tensor : request_.outputs) {
      auto batch = batches.end();
      if (request_.reduces()) {
        batch = std::ranges::find(batches, tensor.dtype, [](auto& of) { return of[0]->dtype; });
      } else if (!batches.empty() && filled + tensor.size_in_bytes() <= limit) {
        --batch;
      } else {
        filled = 0;
      }
      (batch == batches.end() ? batches.emplace_back() : *batch).push_back(&tensor);
      filled += tensor.size_in_bytes();
    }
    return batches;
  }

  void run_coalesced() {
    if (request_.outputs.empty()) transport_.barrier(call_);
    const bool reads = request_.reduces() || rank_ == request_.root;
    for (const auto& batch : batches()) {
      const bool in_place = batch.size() == 1 && is_dense(*batch[0]);
      size_t size = 0;
      for (const Tensor* tensor : batch) size += tensor->size_in_bytes();
      const Scratch buffer(in_place ? 0 : size);
      const Bytes bytes = in_place ? Bytes(batch[0]->data, size) : buffer.bytes();
      const auto copy_each = [&](auto copy) {
        std::byte* next = bytes.data();
        for (const Tensor* tensor : batch) {
          copy(*tensor, next);
          next += tensor->size_in_bytes();
        }
      };
      if (reads && !in_place) copy_each(pack);
      if (request_.reduces()) {
        transport_.all_reduce(call_, bytes, reduction(batch[0]->dtype));
      } else {
        transport_.broadcast(call_, bytes, request_.root);
      }
      if (request_.writes(0, rank_) && !in_place) copy_each(unpack);
    }
  }

  // Whether the only overlap is this rank's own part lying exactly where it belongs.
  bool is_exactly_in_place(const Tensor& input, const Tensor& output) const {
    if (!is_dense(input) || !is_dense(output)) return false;
    const auto own = [&](const Tensors& list) { return &list[list.size() > 1 ? rank_ : 0]; };
    switch (request_.op) {
      case Op::kAllGatherIntoTensor:
        return input.data == output.data + rank_ * input.size_in_bytes();
      case Op::kReduceScatterTensor:
        return output.data == input.data + rank_ * output.size_in_bytes();
      case Op::kAllToAllSingle:
        return false;
      default:
        return input.data == output.data && &input == own(request_.inputs) &&
               &output == own(request_.outputs);
    }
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

  void run_out_of_place() {
    DenseList inputs;
    for (const Tensor& input : request_.inputs) {
      const bool would_be_overwritten = std::ranges::any_of(request_.outputs, [&](auto& output) {
        return may_overlap(input, output) && !is_exactly_in_place(input, output);
      });
      inputs.add(input, would_be_overwritten ? Dense::kCopyOfValues : Dense::kValues);
    }
    DenseList outputs;
    for (const Tensor& output : request_.outputs) outputs.add(output, Dense::kAnything);
    transfer(outputs, inputs);
    outputs.write_back();
  }

  void transfer(const DenseList& outputs, const DenseList& inputs) {
    const Dtype dtype = request_.any_tensor()->dtype;
    switch (request_.op) {
      case Op::kAllGather:
        return transport_.all_gather(call_, outputs.bytes(), inputs.only());
      case Op::kAllGatherIntoTensor:
        return transport_.all_gather(call_, equal_parts(outputs.only(), size_), inputs.only());
      case Op::kGather:
        return transport_.gather(call_, outputs.bytes(), inputs.only(), request_.root);
      case Op::kScatter:
        return transport_.scatter(call_, outputs.only(), inputs.bytes(), request_.root);
      case Op::kReduceScatter:
        return transport_.reduce_scatter(call_, outputs.only(), inputs.bytes(), reduction(dtype));
      case Op::kReduceScatterTensor:
        call_.single_tensor = true;
        return transport_.reduce_scatter(call_, outputs.only(), equal_parts(inputs.only(), size_),
                                         reduction(dtype));
      case Op::kAllToAllSingle:
        return transport_.all_to_all(
            call_, split(outputs.only(), request_.outputs[0], request_.output_splits),
            split(inputs.only(), request_.inputs[0], request_.input_splits));
      default:
        return transport_.all_to_all(call_, outputs.bytes(), inputs.bytes());
    }
  }

  Transport& transport_;
  Call& call_;
  const Request& request_;
  const int64_t rank_;
  const int64_t size_;
  std::vector<double> factors_;
};

}  // namespace

void run_collective(Transport& transport, Call& call, const Request& request) {
  Collective(transport, call, request).run();
}

std::vector<std::string> all_gather_bytes(Transport& transport, Call& call, std::string mine) {
  const Mesh& mesh = call.watch.mesh();
  std::vector<uint64_t> sizes(mesh.size(), mine.size());
  std::vector<Bytes> parts = equal_parts(std::as_writable_bytes(std::span(sizes)), mesh.size());
  transport.all_gather(call, parts, parts[mesh.rank()]);

  std::vector<std::string> texts(mesh.size());
  texts[mesh.rank()] = std::move(mine);
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank].resize(sizes[rank]);
    parts[rank] = std::as_writable_bytes(std::span(texts[rank]));
  }
  transport.all_gather(call, parts, parts[mesh.rank()]);
  return texts;
}

}  // namespace ddpffi
