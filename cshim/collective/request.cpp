#include "collective/request.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "collective/sparse.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

// By Op, and by DdpReduceOp.
constexpr std::array kOpNames = {"barrier",
                                 "all_reduce",
                                 "all_reduce_coalesced",
                                 "broadcast",
                                 "broadcast_coalesced",
                                 "reduce",
                                 "all_gather",
                                 "all_gather_into_tensor",
                                 "gather",
                                 "scatter",
                                 "reduce_scatter",
                                 "reduce_scatter_tensor",
                                 "all_to_all",
                                 "all_to_all_single",
                                 "send",
                                 "recv"};
constexpr std::array kReduceOpNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                       "BAND", "BOR", "BXOR",    "PREMUL_SUM"};

bool is_coalesced(Op op) { return op == Op::kAllReduceCoalesced || op == Op::kBroadcastCoalesced; }

class Validator {
 public:
  Validator(const Request& request, int64_t rank, int64_t size)
      : request_(request),
        outputs_(request.outputs),
        inputs_(request.inputs),
        rank_(rank),
        size_(size) {}

  void validate() const {
    if (request_.has_root()) check_rank(request_.root, "the root");
    check_arguments();
    if (request_.reduces()) {
      expect(request_.reduce_op >= 0 && request_.reduce_op < std::ssize(kReduceOpNames),
             "unknown reduce op ", request_.reduce_op);
    }
    for (const Tensor& tensor : inputs_) check_tensor(tensor);
    for (size_t index = 0; index < outputs_.size(); ++index) {
      check_tensor(outputs_[index]);
      if (request_.writes(index, rank_)) check_writable(outputs_[index]);
    }
    // In a list that is worked on in place, one tensor may well stand twice.
    if (!inputs_.empty() && outputs_.size() > 1) {
      expect(!elements_overlap(outputs_), "the outputs share memory with each other");
    }
  }

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... parts) const {
    if (!condition) fail(DDP_ERROR_INVALID_ARGUMENT, request_.name(), ": ", parts...);
  }

  void check_rank(int64_t rank, const char* role) const {
    expect(rank >= 0 && rank < size_, role, " must be a rank from 0 to ", size_ - 1, ", but is ",
           rank);
  }

  void check_list(const Tensors& list, const char* role, bool needed = true) const {
    if (needed) {
      expect(std::ssize(list) == size_, "needs ", size_, ' ', role, ", one for each rank, but got ",
             list.size());
    } else {
      expect(list.empty(), "only the root passes a list of ", role);
    }
  }

  void check_same_shape(const Tensor& a, const Tensor& b, const char* what) const {
    if (request_.ignores_shapes ? a.count != b.count : a.shape != b.shape) {
      expect(false, what, " must have one shape, but are ", a.describe(), " and ", b.describe());
    }
  }

  void check_multiple(const Tensor& whole, const Tensor& part) const {
    if (whole.count != part.count * size_) {
      expect(false, whole.describe(), " must have ", size_, " times as many elements as ",
             part.describe());
    }
  }

  void check_splits(const Tensor& tensor, const std::vector<int64_t>& splits,
                    const char* role) const {
    expect(!tensor.shape.empty(), "the ", role, " has no dimension to split");
    const int64_t rows = tensor.shape[0];
    if (splits.empty()) {
      expect(rows % size_ == 0, "the ", role, "'s ", rows, " rows do not divide among ", size_,
             " ranks");
      return;
    }
    expect(std::ssize(splits) == size_, "needs ", size_, ' ', role, " splits, but got ",
           splits.size());
    int64_t left = rows;
    for (const int64_t split : splits) {
      expect(split >= 0, "an ", role, " split is negative: ", split);
      expect(split <= left, "the ", role, " splits add up to more than its ", rows, " rows");
      left -= split;
    }
    expect(left == 0, "the ", role, " splits add up to ", rows - left, ", not its ", rows, " rows");
  }

  void check_arguments() const {
    constexpr const char* kOwnPart = "this rank's own input and output";
    const bool is_root = rank_ == request_.root;
    switch (request_.op) {
      case Op::kBroadcast:
      case Op::kAllReduce:
        expect(!outputs_.empty(), "needs at least one tensor");
        expect(request_.root_tensor >= 0 && request_.root_tensor < std::ssize(outputs_),
               "the root tensor must be from 0 to ", outputs_.size() - 1, ", but is ",
               request_.root_tensor);
        for (size_t index = 1; index < outputs_.size(); ++index) {
          check_same_shape(outputs_[0], outputs_[index], "replicas");
        }
        break;
      case Op::kBroadcastCoalesced:
        expect(request_.buffer_size >= 0, "the buffer size is negative: ", request_.buffer_size);
        break;
      case Op::kAllGather:
      case Op::kGather:
        check_list(outputs_, "outputs", request_.op == Op::kAllGather || is_root);
        if (!outputs_.empty()) check_same_shape(inputs_[0], outputs_[rank_], kOwnPart);
        break;
      case Op::kReduceScatter:
      case Op::kScatter:
        check_list(inputs_, "inputs", request_.op == Op::kReduceScatter || is_root);
        if (!inputs_.empty()) check_same_shape(inputs_[rank_], outputs_[0], kOwnPart);
        break;
      case Op::kAllGatherIntoTensor:
        check_multiple(outputs_[0], inputs_[0]);
        break;
      case Op::kReduceScatterTensor:
        check_multiple(inputs_[0], outputs_[0]);
        break;
      case Op::kAllToAll:
        check_list(outputs_, "outputs");
        check_list(inputs_, "inputs");
        check_same_shape(inputs_[rank_], outputs_[rank_], kOwnPart);
        break;
      case Op::kAllToAllSingle:
        check_splits(outputs_[0], request_.output_splits, "output");
        check_splits(inputs_[0], request_.input_splits, "input");
        expect(split_count(inputs_[0], request_.input_splits, rank_, size_) ==
                   split_count(outputs_[0], request_.output_splits, rank_, size_),
               "this rank's own parts of the input and the output differ in size");
        break;
      case Op::kSend:
      case Op::kRecv:
        if (request_.op == Op::kSend || request_.root != DDP_ANY_SOURCE) {
          check_rank(request_.root, "the other rank");
        }
        expect(request_.root != rank_ && size_ > 1, "a rank cannot send to itself");
        expect(request_.has_private_tag || (request_.tag >= 0 && request_.tag <= INT32_MAX),
               "the tag must be from 0 to ", INT32_MAX, ", but is ", request_.tag);
        break;
      default:
        break;
    }
  }

  void check_tensor(const Tensor& tensor) const {
    const Tensor& first = *request_.any_tensor();
    if (tensor.device_type != first.device_type ||
        (tensor.dtype != first.dtype && !is_coalesced(request_.op))) {
      expect(false, "the tensors must have one dtype and kind of device, but are ",
             first.describe(), " and ", tensor.describe());
    }
    if (tensor.sparse) {
      if (request_.op != Op::kAllReduce || outputs_.size() > 1 || request_.reduce_op > DDP_AVG) {
        fail(DDP_ERROR_UNSUPPORTED, request_.name(),
             ": a sparse tensor can only be all-reduced, by itself, with SUM or AVG");
      }
    } else {
      expect(tensor.data != nullptr || tensor.count == 0, "a tensor has no memory of its own");
    }
    if (request_.reduces()) check_reducible(tensor.dtype);
  }

  void check_reducible(Dtype dtype) const {
    const auto op = static_cast<DdpReduceOp>(request_.reduce_op);
    if (find_kernel(dtype, op) == nullptr) {
      fail(DDP_ERROR_UNSUPPORTED, request_.name(), ": ", kReduceOpNames[op], " is not defined for ",
           dtype_name(dtype));
    }
    if (op == DDP_PREMUL_SUM && is_integer(dtype)) {
      const double factor = request_.premul_factor;
      expect(factor == std::trunc(factor) && std::abs(factor) < 0x1p63, "PREMUL_SUM on ",
             dtype_name(dtype), " needs a whole factor, but got ", factor);
    }
  }

  void check_writable(const Tensor& tensor) const {
    expect(!tensor.read_only, "an output is read-only");
    if (elements_overlap({&tensor, 1})) {
      expect(false, "cannot write to ", tensor.describe(),
             ", whose elements overlap in memory, as an expanded tensor's do; clone it first");
    }
  }

  const Request& request_;
  const Tensors& outputs_;
  const Tensors& inputs_;
  const int64_t rank_;
  const int64_t size_;
};

class CallHash {
 public:
  explicit CallHash(bool ignores_shapes = false) : ignores_shapes_(ignores_shapes) {}

  CallHash& add(uint64_t value) {
    state_ = (state_ ^ value) * 0x9e3779b97f4a7c15;
    state_ ^= state_ >> 29;
    return *this;
  }
  CallHash& add(const Extents& shape) {
    for (const int64_t extent : shape) add(extent);
    return add(shape.size());
  }
  CallHash& add(const Tensor& tensor) {
    if (tensor.sparse) add(tensor.sparse_dimensions);
    add(uint64_t{tensor.sparse} << 40 | uint64_t{tensor.device_type} << 32 | tensor.dtype);
    return ignores_shapes_ && !tensor.sparse ? add(tensor.count) : add(tensor.shape);
  }
  CallHash& add(std::string_view text) { return add(std::hash<std::string_view>()(text)); }

  // Never Signature::kRefused. Mixed once more, since balances add these up.
  uint64_t value() const { return CallHash(*this).add(0x2545f4914f6cdd1d).add(state_).state_ | 1; }

 private:
  bool ignores_shapes_;
  uint64_t state_ = 0x243f6a8885a308d3;
};

uint64_t balance_of(const Request& request, int64_t rank, int64_t size) {
  const Tensors& inputs = request.inputs;
  const Tensors& outputs = request.outputs;
  const auto transfer = [&](int64_t sender, int64_t receiver, const auto& part) {
    return CallHash(request.ignores_shapes).add(sender).add(receiver).add(part).value();
  };
  uint64_t balance = 0;
  switch (request.op) {
    case Op::kGather:
      balance += transfer(rank, request.root, inputs[0]);
      break;
    case Op::kScatter:
      balance -= transfer(request.root, rank, outputs[0]);
      break;
    case Op::kAllToAll:
    case Op::kAllToAllSingle:
      break;
    default:
      return 0;
  }
  for (int64_t peer = 0; peer < size; ++peer) {
    if (request.op == Op::kAllToAllSingle) {
      balance += transfer(rank, peer, split_count(inputs[0], request.input_splits, peer, size));
      balance -= transfer(peer, rank, split_count(outputs[0], request.output_splits, peer, size));
      continue;
    }
    if (request.op != Op::kGather && !inputs.empty()) balance += transfer(rank, peer, inputs[peer]);
    if (request.op != Op::kScatter && !outputs.empty()) {
      balance -= transfer(peer, rank, outputs[peer]);
    }
  }
  return balance;
}

template <class Items, class Describe>
std::string describe_list(const Items& items, const Describe& describe_item) {
  constexpr size_t kMostShown = 32;
  std::string text = "[";
  for (size_t index = 0; index < std::min<size_t>(items.size(), kMostShown); ++index) {
    text += concat(index > 0 ? ", " : "", std::invoke(describe_item, items[index]));
  }
  if (items.size() > kMostShown) text += concat(" and ", items.size() - kMostShown, " more");
  return text + "]";
}

std::string describe_tensors(const Tensors& tensors) {
  return tensors.size() == 1 ? tensors[0].describe() : describe_list(tensors, &Tensor::describe);
}

}  // namespace

const char* op_name(Op op) { return kOpNames[static_cast<size_t>(op)]; }

bool Request::reduces() const {
  return op == Op::kAllReduce || op == Op::kAllReduceCoalesced || op == Op::kReduce ||
         op == Op::kReduceScatter || op == Op::kReduceScatterTensor;
}

bool Request::has_root() const {
  return op == Op::kBroadcast || op == Op::kBroadcastCoalesced || op == Op::kReduce ||
         op == Op::kGather || op == Op::kScatter;
}

bool Request::writes(size_t index, int64_t rank) const {
  switch (op) {
    case Op::kBroadcast:
      return rank != root || static_cast<int64_t>(index) != root_tensor;
    case Op::kBroadcastCoalesced:
      return rank != root;
    case Op::kReduce:
      return rank == root;
    default:
      return true;
  }
}

const Tensor* Request::any_tensor() const {
  if (!outputs.empty()) return outputs.data();
  return inputs.empty() ? nullptr : inputs.data();
}

void validate(const Request& request, int64_t rank, int64_t size) {
  Validator(request, rank, size).validate();
}

int64_t split_count(const Tensor& tensor, const std::vector<int64_t>& splits, int64_t rank,
                    int64_t size) {
  if (tensor.count == 0) return 0;
  return splits.empty() ? tensor.count / size : tensor.count / tensor.shape[0] * splits[rank];
}

Signature signature_of(const Request& request, int64_t rank, int64_t size) {
  CallHash hash(request.ignores_shapes);
  hash.add(static_cast<uint64_t>(request.op) << 8 | (request.reduces() ? request.reduce_op : 0));
  hash.add(request.root).add(request.root_tensor).add(request.buffer_size).add(request.divisor);
  if (request.label != nullptr) hash.add(std::string_view(request.label));
  switch (request.op) {
    case Op::kAllGatherIntoTensor:
    case Op::kReduceScatter:
    case Op::kReduceScatterTensor:
      for (const Tensor& tensor : request.inputs) hash.add(tensor);
      break;
    case Op::kGather:
    case Op::kScatter:
    case Op::kAllToAll:
    case Op::kAllToAllSingle:
      hash.add(request.any_tensor()->dtype).add(request.any_tensor()->device_type);
      break;
    default:
      for (const Tensor& tensor : request.outputs) hash.add(tensor);
  }
  return {hash.value(), balance_of(request, rank, size)};
}

Signature signature_of(std::string_view description) {
  return {CallHash().add(description).value(), 0};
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
