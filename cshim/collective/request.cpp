#include "collective/request.h"

#include <algorithm>

#include "base/hash.h"

namespace ddpffi {
namespace {

void add_tensor(Hash& hash, const Tensor& tensor, bool ignores_shapes) {
  if (tensor.sparse) hash.add(tensor.sparse_dimensions);
  hash.add(uint64_t{tensor.sparse} << 40 | uint64_t{tensor.device_type} << 32 | tensor.dtype);
  if (ignores_shapes && !tensor.sparse) {
    hash.add(tensor.count);
    return;
  }
  for (const int64_t extent : tensor.shape) hash.add(extent);
  hash.add(tensor.shape.size());
}

// Returns the hashes of the parts that this rank sends, minus those of the parts that it receives.
// The sum over all ranks is zero if both ends of every part agree.
uint64_t balance_of(const Request& request, int64_t rank, int64_t size) {
  const auto total_of = [&](const Tensors& list, const std::vector<int64_t>& splits, bool sends) {
    const bool is_split = request.op == Op::kAllToAllSingle;
    const bool is_whole = request.op == (sends ? Op::kGather : Op::kScatter);
    uint64_t total = 0;
    for (int64_t index = 0; index < (is_split ? size : std::ssize(list)); ++index) {
      const int64_t peer = is_whole ? request.root : index;
      Hash hash = Hash().add(sends ? rank : peer).add(sends ? peer : rank);
      if (is_split) {
        hash.add(split_count(list[0], splits, peer, size));
      } else {
        add_tensor(hash, list[index], request.is_from_c10d);
      }
      total += hash.value();
    }
    return total;
  };
  return total_of(request.inputs, request.input_splits, true) -
         total_of(request.outputs, request.output_splits, false);
}

template <class Items, class Describe>
std::string describe_list(const Items& items, const Describe& describe_item) {
  constexpr size_t kMaxShown = 32;
  std::string text = "[";
  for (size_t index = 0; index < std::min<size_t>(items.size(), kMaxShown); ++index) {
    text += concat(index > 0 ? ", " : "", std::invoke(describe_item, items[index]));
  }
  if (items.size() > kMaxShown) text += concat(" and ", items.size() - kMaxShown, " more");
  return text + "]";
}

std::string describe_tensors(const Tensors& tensors) {
  return tensors.size() == 1 ? tensors[0].describe() : describe_list(tensors, &Tensor::describe);
}

}  // namespace

bool Request::writes(size_t index, int64_t rank) const {
  const Operation& kind = operation(op);
  if (kind.written == Operation::kRoot) return rank == root;
  const bool is_source = kind.is_coalesced || static_cast<int64_t>(index) == root_tensor;
  return kind.written == Operation::kEveryRank || rank != root || !is_source;
}

std::vector<std::vector<Tensor>> Request::batches() const {
  const size_t limit = buffer_size > 0 ? buffer_size : 4 << 20;
  std::vector<std::vector<Tensor>> batches;
  size_t filled = 0;
  for (const Tensor& tensor : outputs) {
    auto batch = batches.end();
    if (reduces()) {
      batch = std::ranges::find(batches, tensor.dtype, [](auto& of) { return of[0].dtype; });
    } else if (!batches.empty() && filled + tensor.size_in_bytes() <= limit) {
      --batch;
    } else {
      filled = 0;
    }
    (batch == batches.end() ? batches.emplace_back() : *batch).push_back(tensor);
    filled += tensor.size_in_bytes();
  }
  return batches;
}

const Tensor* Request::any_tensor() const {
  if (!outputs.empty()) return outputs.data();
  return inputs.empty() ? nullptr : inputs.data();
}

int64_t split_count(const Tensor& tensor, const std::vector<int64_t>& splits, int64_t rank,
                    int64_t size) {
  if (tensor.count == 0) return 0;
  return splits.empty() ? tensor.count / size : tensor.count / tensor.shape[0] * splits[rank];
}

Signature signature_of(const Request& request, int64_t rank, int64_t size) {
  Hash hash;
  hash.add(static_cast<uint64_t>(request.op) << 8 | (request.reduces() ? request.reduce_op : 0));
  hash.add(request.root).add(request.root_tensor).add(request.buffer_size).add(request.divisor);
  if (request.label != nullptr) hash.add(std::string_view(request.label));
  const Operation::Compared compared = operation(request.op).compared;
  if (compared == Operation::kParts) {
    hash.add(request.any_tensor()->dtype).add(request.any_tensor()->device_type);
    return {hash.value(), balance_of(request, rank, size)};
  }
  for (const Tensor& tensor : compared == Operation::kInputs ? request.inputs : request.outputs) {
    add_tensor(hash, tensor, request.is_from_c10d);
  }
  return {hash.value(), 0};
}

Signature signature_of(std::string_view description) {
  return {Hash().add(description).value(), 0};
}

CallRecord record_of(const Request& request, uint64_t hash) {
  CallRecord record{request.name(), hash};
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) record.bytes += static_cast<int64_t>(tensor.size_in_bytes());
  }
  if (const Tensor* tensor = request.any_tensor()) {
    const bool fits = tensor->shape.size() <= record.shape.size();
    record.dtype = tensor->dtype;
    record.dimensions = fits ? std::ssize(tensor->shape) : 1;
    record.shape[0] = tensor->count;
    if (record.dimensions > 1) std::ranges::copy(tensor->shape, record.shape.begin());
  }
  const Operation& kind = operation(request.op);
  if (kind.reduces && request.reduce_op != DDP_SUM) {
    record.reduction = kReduceOpNames[request.reduce_op];
  }
  if (kind.has_root && !is_point_to_point(request.op)) record.root = request.root;
  return record;
}

std::string describe(const Request& request) {
  std::string arguments;
  const auto add = [&](const auto&... parts) {
    arguments += concat(arguments.empty() ? "" : ", ", parts...);
  };
  if (!request.outputs.empty()) {
    add(request.inputs.empty() ? "" : "output=", describe_tensors(request.outputs));
  }
  if (!request.outputs.empty() && request.outputs[0].sparse) {
    add("sparse_dim=", int{request.outputs[0].sparse_dimensions});
  }
  if (!request.inputs.empty()) add("input=", describe_tensors(request.inputs));
  if (!request.output_splits.empty()) {
    add("output_splits=", describe_list(request.output_splits, std::identity()));
  }
  if (!request.input_splits.empty()) {
    add("input_splits=", describe_list(request.input_splits, std::identity()));
  }
  if (request.reduces()) add("op=", kReduceOpNames[request.reduce_op]);
  if (request.has_root()) add("root=", request.root);
  if (request.root_tensor != 0) add("root_tensor=", request.root_tensor);
  if (request.buffer_size != 0) add("buffer_size=", request.buffer_size);
  const std::string call = concat(op_name(request.op), '(', arguments, ')');
  return request.label != nullptr ? concat(call, " for ", request.label) : call;
}

}  // namespace ddpffi
