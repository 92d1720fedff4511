#include "collective/validator.h"

#include <cmath>

#include "tensor/layout.h"
#include "tensor/overlap.h"

namespace ddpffi {
namespace {

class Validator {
 public:
  Validator(const Request& request, int64_t rank, int64_t size)
      : request_(request), rank_(rank), size_(size) {}

  void validate() const {
    if (request_.has_root()) check_rank(request_.root, "the root");
    check_for_op();
    if (request_.reduces()) {
      expect(request_.reduce_op >= 0 && request_.reduce_op < std::ssize(kReduceOpNames),
             "unknown reduce op ", request_.reduce_op);
    }
    for (const Tensor& tensor : inputs_) check_tensor(tensor);
    for (size_t index = 0; index < outputs_.size(); ++index) {
      check_tensor(outputs_[index]);
      if (request_.writes(index, rank_)) check_writable(outputs_[index]);
    }
    // A call that works in place may list a tensor twice.
    if (!inputs_.empty() && outputs_.size() > 1) {
      expect(!elements_overlap(outputs_), "the outputs share memory with each other");
    }
  }

 private:
  template <class... Parts>
  void expect(bool condition, const Parts&... parts) const {
    if (!condition) fail(DDP_ERROR_INVALID_ARGUMENT, request_.name(), ": ", parts...);
  }

  void check_for_op() const {
    switch (request_.op) {
      case Op::kBarrier:
      case Op::kAllReduceCoalesced:
      case Op::kReduce:
        return;
      case Op::kAllReduce:
      case Op::kBroadcast:
        return check_replicas();
      case Op::kBroadcastCoalesced:
        return expect(request_.buffer_size >= 0,
                      "the buffer size is negative: ", request_.buffer_size);
      case Op::kAllGather:
      case Op::kGather:
        return check_parts(outputs_, "outputs", inputs_[0]);
      case Op::kScatter:
      case Op::kReduceScatter:
        return check_parts(inputs_, "inputs", outputs_[0]);
      case Op::kAllGatherIntoTensor:
        return check_multiple(outputs_[0], inputs_[0]);
      case Op::kReduceScatterTensor:
        return check_multiple(inputs_[0], outputs_[0]);
      case Op::kAllToAll:
        check_length(outputs_, "outputs");
        return check_parts(inputs_, "inputs", outputs_[rank_]);
      case Op::kAllToAllSingle:
        check_splits(outputs_[0], request_.output_splits, "output");
        check_splits(inputs_[0], request_.input_splits, "input");
        return expect(split_count(inputs_[0], request_.input_splits, rank_, size_) ==
                          split_count(outputs_[0], request_.output_splits, rank_, size_),
                      "this rank's own parts of the input and the output differ in size");
      case Op::kSend:
      case Op::kRecv:
        return check_message();
    }
  }

  void check_rank(int64_t rank, const char* role) const {
    expect(rank >= 0 && rank < size_, role, " must be a rank from 0 to ", size_ - 1, ", but is ",
           rank);
  }

  void check_length(const Tensors& list, const char* role) const {
    expect(std::ssize(list) == size_, "needs ", size_, ' ', role, ", one for each rank, but got ",
           list.size());
  }

  void check_replicas() const {
    expect(!outputs_.empty(), "needs at least one tensor");
    expect(request_.root_tensor >= 0 && request_.root_tensor < std::ssize(outputs_),
           "the root tensor must be from 0 to ", outputs_.size() - 1, ", but is ",
           request_.root_tensor);
    for (size_t index = 1; index < outputs_.size(); ++index) {
      check_same_shape(outputs_[0], outputs_[index], "replicas");
    }
  }

  // `list` must have a part for each rank. If the call has a root, only the root passes a list.
  void check_parts(const Tensors& list, const char* role, const Tensor& own_part) const {
    if (request_.has_root() && rank_ != request_.root) {
      return expect(list.empty(), "only the root passes a list of ", role);
    }
    check_length(list, role);
    check_same_shape(&list == &inputs_ ? list[rank_] : own_part,
                     &list == &inputs_ ? own_part : list[rank_],
                     "this rank's own input and output");
  }

  void check_message() const {
    if (request_.op == Op::kSend || request_.root != DDP_ANY_SOURCE) {
      check_rank(request_.root, "the other rank");
    }
    expect(request_.root != rank_ && size_ > 1, "a rank cannot send to itself");
    expect(request_.has_private_tag || (request_.tag >= 0 && request_.tag <= INT32_MAX),
           "the tag must be from 0 to ", INT32_MAX, ", but is ", request_.tag);
  }

  void check_same_shape(const Tensor& a, const Tensor& b, const char* what) const {
    if (request_.is_from_c10d ? a.count != b.count : a.shape != b.shape) {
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

  void check_tensor(const Tensor& tensor) const {
    const Tensor& first = *request_.any_tensor();
    if (tensor.device_type != first.device_type ||
        (tensor.dtype != first.dtype && !operation(request_.op).is_coalesced)) {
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
    constexpr const char* kOnlyMoved =
        ": records, dates, strings and numbers in another byte order can only be moved";
    const auto op = static_cast<DdpReduceOp>(request_.reduce_op);
    if (find_kernel(dtype, op) == nullptr) {
      fail(DDP_ERROR_UNSUPPORTED, request_.name(), ": ", kReduceOpNames[op], " is not defined for ",
           dtype_name(dtype), is_tagged_byte(dtype) ? kOnlyMoved : "");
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
  const Tensors& outputs_ = request_.outputs;
  const Tensors& inputs_ = request_.inputs;
  const int64_t rank_;
  const int64_t size_;
};

}  // namespace

void validate(const Request& request, int64_t rank, int64_t size) {
  Validator(request, rank, size).validate();
}

}  // namespace ddpffi
