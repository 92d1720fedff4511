#include "collective/runner.h"

#include <algorithm>

#include "collective/sparse.h"

namespace ddpffi {

Runner::OutOfPlace::OutOfPlace(const Runner& runner, InPlace in_place) {
  for (const Tensor& input : runner.request.inputs) {
    const bool is_overwritten = std::ranges::any_of(runner.request.outputs, [&](auto& output) {
      return may_overlap(input, output) && !runner.is_in_place(input, output, in_place);
    });
    const Dense::Start start = is_overwritten ? Dense::kCopyOfValues : Dense::kValues;
    inputs.push_back(dense_inputs_.emplace_back(input, start).bytes());
  }
  for (const Tensor& output : runner.request.outputs) {
    outputs.push_back(dense_outputs_.emplace_back(output, Dense::kAnything).bytes());
  }
}

void Runner::OutOfPlace::write_back() const {
  for (const Dense& output : dense_outputs_) output.write_back();
}

Runner::Runner(Transport& transport, Call& call, const Request& request)
    : transport(transport),
      call(call),
      request(request),
      rank_(transport.team().rank()),
      size_(transport.team().size()) {
  if (request.reduce_op != DDP_PREMUL_SUM || !request.reduces()) return;
  // Each rank has its own factor, and the kernels apply them all at full precision.
  factors_.assign(size_, request.premul_factor);
  const auto places = parts(std::as_writable_bytes(std::span(factors_)));
  transport.all_gather(call, places, places[rank_]);
}

Reduction Runner::reduction(Dtype dtype, int64_t replicas) const {
  return {dtype, static_cast<DdpReduceOp>(request.reduce_op),
          request.divisor != 0 ? request.divisor : size_ * replicas, factors_};
}

void Runner::all_reduce() {
  const Tensor& tensor = request.outputs[0];
  if (tensor.sparse) return all_reduce_sparse(transport, call, request);
  if (request.outputs.size() > 1) return all_reduce_replicas();
  const Dense dense(tensor, Dense::kValues);
  transport.all_reduce(call, dense.bytes(), reduction());
  dense.write_back();
}

void Runner::reduce() {
  const Dense dense(request.outputs[0], Dense::kValues);
  transport.reduce(call, dense.bytes(), request.root, reduction());
  if (rank_ == request.root) dense.write_back();
}

// Reducing the local ones first would round twice, and break AVG's rule for integers.
void Runner::all_reduce_replicas() {
  const Tensors& replicas = request.outputs;
  const auto count = std::ssize(replicas);
  const size_t size = replicas[0].size_in_bytes();
  const Scratch everything(size * count * size_);
  const auto of_ranks = equal_parts(everything.bytes(), size_);
  for (int64_t index = 0; index < count; ++index) {
    pack(replicas[index], of_ranks[rank_].data() + index * size);
  }
  transport.all_gather(call, of_ranks, of_ranks[rank_]);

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

void Runner::broadcast() {
  const Tensors& replicas = request.outputs;
  const Tensor& first = replicas[request.root_tensor];
  const bool shares_memory = std::ranges::any_of(
      replicas, [&](const Tensor& other) { return &other != &first && may_overlap(other, first); });
  const Dense::Start start = rank_ == request.root ? Dense::kValues : Dense::kAnything;
  const Dense dense(first, shares_memory ? Dense::kCopyOfValues : start);
  transport.broadcast(call, dense.bytes(), request.root);
  if (rank_ != request.root) dense.write_back();
  for (const Tensor& replica : replicas) {
    if (&replica != &first) unpack(replica, dense.bytes().data());
  }
}

void Runner::run_coalesced() {
  if (request.outputs.empty()) transport.barrier(call);
  const bool reads = request.reduces() || rank_ == request.root;
  for (const auto& batch : request.batches()) {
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
    if (request.reduces()) {
      transport.all_reduce(call, bytes, reduction(batch[0].dtype));
    } else {
      transport.broadcast(call, bytes, request.root);
    }
    if (request.writes(0, rank_) && !in_place) copy_each(unpack);
  }
}

// Whether the only overlap is this rank's own part lying exactly where it belongs.
bool Runner::is_in_place(const Tensor& input, const Tensor& output, InPlace allowed) const {
  if (allowed == kNowhere || !is_dense(input) || !is_dense(output)) return false;
  if (allowed == kPartOfWhole) {
    const auto& [part, whole] =
        input.count < output.count ? std::tie(input, output) : std::tie(output, input);
    return part.data == whole.data + rank_ * part.size_in_bytes();
  }
  const auto own = [&](const Tensors& list) { return &list[list.size() > 1 ? rank_ : 0]; };
  return input.data == output.data && &input == own(request.inputs) &&
         &output == own(request.outputs);
}

std::vector<Bytes> Runner::split(Bytes whole, const Tensor& tensor,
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

void Runner::all_to_all_single() {
  const OutOfPlace data(*this, kNowhere);
  transport.all_to_all(call, split(data.outputs[0], request.outputs[0], request.output_splits),
                       split(data.inputs[0], request.inputs[0], request.input_splits));
  data.write_back();
}

void run_collective(Transport& transport, Call& call, const Request& request) {
  Runner runner(transport, call, request);
  operation(request.op).run(runner);
}

std::vector<std::string> all_gather_bytes(Transport& transport, Call& call, std::string mine) {
  const Team& team = transport.team();
  std::vector<uint64_t> sizes(team.size(), mine.size());
  std::vector<Bytes> parts = equal_parts(std::as_writable_bytes(std::span(sizes)), team.size());
  transport.all_gather(call, parts, parts[team.rank()]);

  std::vector<std::string> texts(team.size());
  texts[team.rank()] = std::move(mine);
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank].resize(sizes[rank]);
    parts[rank] = std::as_writable_bytes(std::span(texts[rank]));
  }
  transport.all_gather(call, parts, parts[team.rank()]);
  return texts;
}

}  // namespace ddpffi
