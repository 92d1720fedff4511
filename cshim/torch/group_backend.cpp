#include "torch/group_backend.h"

#include "torch/aten.h"

namespace ddpffi {
namespace {

// In c10d's options, -1 is no timeout and 0 one that has run out. In a request, 0 is none.
Millis request_timeout(Millis timeout) {
  return timeout < Millis(0) ? Millis(0) : std::clamp(timeout, Millis(1), kForever);
}

// As Gloo names it to torch's tools.
const char* title_of(const Request& request) {
  // By Op.
  constexpr std::array kTitles = {"barrier",    "all_reduce", "all_reduce",     "broadcast",
                                  "broadcast",  "reduce",     "all_gather",     "all_gather",
                                  "gather",     "scatter",    "reduce_scatter", "reduce_scatter",
                                  "all_to_all", "all_to_all", "send",           "recv"};
  static_assert(kTitles.size() == static_cast<size_t>(Op::kRecv) + 1);
  if (request.op == Op::kRecv && request.root == DDP_ANY_SOURCE) return "recvAnySource";
  const Tensor* first = request.any_tensor();
  return first != nullptr && first->sparse ? "sparse_all_reduce"
                                           : kTitles[static_cast<size_t>(request.op)];
}

double premul_factor_of(const c10d::ReduceOp& op) {
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  require(factor != nullptr, "PREMUL_SUM needs a factor");
  return factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                         : factor->double_factor;
}

// c10d's signatures date from when a process could bring a tensor for each of its devices.
template <class Item>
const Item& only(const std::vector<Item>& items, Op op) {
  require(items.size() == 1, op_name(op), ": needs one tensor or list on each rank, but got ",
          items.size());
  return items[0];
}

at::TensorList list_if_any(const TorchTensorLists& lists, Op op) {
  return lists.empty() ? at::TensorList() : only(lists, op);
}

void require_pairs(size_t outputs, size_t inputs, Op op) {
  require(outputs == inputs, op_name(op), ": got ", outputs, " outputs for ", inputs, " inputs");
}

// In the shape of c10d's options, which sends and receives lack.
struct TransferOptions {
  int64_t rootRank = 0;
  int64_t tag = 0;
  Millis timeout{-1};
  bool asyncOp = true;
};

}  // namespace

// Adds requests to a job.
class GroupBackend::Builder {
 public:
  explicit Builder(Job& job) : job_(job) {}

  Request& add(at::TensorList outputs, at::TensorList inputs = {}) {
    Request& request = job_.requests.emplace_back(job_.op);
    for (const at::Tensor& tensor : outputs) {
      request.outputs.push_back(borrow(tensor, Access::kWrite));
    }
    for (const at::Tensor& tensor : inputs) request.inputs.push_back(borrow(tensor, Access::kRead));
    const at::TensorList results = job_.op == Op::kSend ? inputs : outputs;
    job_.results.insert(job_.results.end(), results.begin(), results.end());
    if (job_.is_traced) {
      const at::TensorList read = inputs.empty() ? outputs : inputs;
      job_.inputs.insert(job_.inputs.end(), read.begin(), read.end());
    }
    return request;
  }

  void nest_results(const TorchTensorLists& lists) {
    if (lists.size() > 1) job_.nested_results = lists;
  }

 private:
  static Tensor borrow(const at::Tensor& tensor, Access access) {
    require(tensor.defined(), "a torch tensor is undefined");
    return borrow_tensor(tensor, access);
  }

  Job& job_;
};

WorkPointer GroupBackend::perform_traced(Job& job) {
  std::shared_ptr<Span> span;
  if (job.is_traced && !job.requests.empty()) {
    span = std::make_shared<Span>();
    const char* title = title_of(job.requests[0]);
    span->start_profiler_event(concat("ddpffi:", title), job.inputs);
    if (keeps_flight_log() && !is_point_to_point(job.op)) span->on_end(log_flight(title, job));
  }
  auto work = perform(job);
  work->nest_results(std::move(job.nested_results));
  if (span) work->end_with(span);
  return work;
}

template <class CallOptions, class Fill>
WorkPointer GroupBackend::submit(Op op, const CallOptions& options, const Fill& fill) {
  try {
    Job job;
    job.op = op;
    job.blocking = !options.asyncOp;
    job.is_traced = keeps_flight_log() || Span::is_profiling();
    try {
      fill(Builder(job));
      for (Request& request : job.requests) {
        request.timeout = request_timeout(options.timeout);
        if constexpr (requires { options.rootRank; }) request.root = options.rootRank;
        if constexpr (requires { options.tag; }) request.tag = options.tag;
        if constexpr (requires { options.reduceOp; }) {
          static_assert(int{c10d::ReduceOp::PREMUL_SUM} == DDP_PREMUL_SUM, "numbered alike");
          request.reduce_op = options.reduceOp.op_;
          if (request.reduce_op == DDP_PREMUL_SUM) {
            request.premul_factor = premul_factor_of(options.reduceOp);
          }
        }
      }
    } catch (const std::exception&) {
      if (!is_point_to_point(op)) refuse(current_error().what());
      throw;
    }
    return perform_traced(job);
  } catch (const Error& error) {
    raise(error);
    throw;
  }
}

WorkPointer GroupBackend::broadcast(TorchTensors& tensors, const c10d::BroadcastOptions& options) {
  return submit(Op::kBroadcast, options,
                [&](Builder job) { job.add(tensors).root_tensor = options.rootTensor; });
}

WorkPointer GroupBackend::allreduce(TorchTensors& tensors, const c10d::AllreduceOptions& options) {
  return submit(Op::kAllReduce, options, [&](Builder job) { job.add(tensors); });
}

WorkPointer GroupBackend::allreduce_sparse(TorchTensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPointer GroupBackend::allreduce_coalesced(TorchTensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  return submit(Op::kAllReduceCoalesced, options, [&](Builder job) { job.add(tensors); });
}

WorkPointer GroupBackend::reduce(TorchTensors& tensors, const c10d::ReduceOptions& options) {
  constexpr Op kOp = Op::kReduce;
  return submit(kOp, options, [&](Builder job) { job.add(only(tensors, kOp)); });
}

WorkPointer GroupBackend::allgather(TorchTensorLists& outputs, TorchTensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  constexpr Op kOp = Op::kAllGather;
  return submit(kOp, options,
                [&](Builder job) { job.add(list_if_any(outputs, kOp), only(inputs, kOp)); });
}

WorkPointer GroupBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return submit(Op::kAllGatherIntoTensor, options, [&](Builder job) { job.add(output, input); });
}

WorkPointer GroupBackend::allgather_coalesced(TorchTensorLists& outputs, TorchTensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  // outputs[r][i] receives rank r's inputs[i].
  return submit(Op::kAllGather, options, [&](Builder job) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      TorchTensors column;
      for (const TorchTensors& row : outputs) {
        require_pairs(row.size(), inputs.size(), Op::kAllGather);
        column.push_back(row[index]);
      }
      job.add(column, inputs[index]);
    }
    job.nest_results(outputs);
  });
}

WorkPointer GroupBackend::allgather_into_tensor_coalesced(TorchTensors& outputs,
                                                          TorchTensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  return submit(Op::kAllGatherIntoTensor, options, [&](Builder job) {
    require_pairs(outputs.size(), inputs.size(), Op::kAllGatherIntoTensor);
    for (size_t index = 0; index < inputs.size(); ++index) job.add(outputs[index], inputs[index]);
  });
}

WorkPointer GroupBackend::gather(TorchTensorLists& outputs, TorchTensors& inputs,
                                 const c10d::GatherOptions& options) {
  constexpr Op kOp = Op::kGather;
  return submit(kOp, options,
                [&](Builder job) { job.add(list_if_any(outputs, kOp), only(inputs, kOp)); });
}

WorkPointer GroupBackend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                             const c10d::GatherOptions& options) {
  return submit(Op::kGather, options, [&](Builder job) {
    TorchTensors parts;
    if (rank_ == options.rootRank) {
      const bool by_rows = output.dim() > 0 && output.size(0) % size_ == 0;
      parts = (by_rows ? output.detach() : output.detach().view(-1)).tensor_split(size_);
    }
    job.add(parts, input);
  });
}

WorkPointer GroupBackend::scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                                  const c10d::ScatterOptions& options) {
  constexpr Op kOp = Op::kScatter;
  return submit(kOp, options,
                [&](Builder job) { job.add(only(outputs, kOp), list_if_any(inputs, kOp)); });
}

WorkPointer GroupBackend::reduce_scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  constexpr Op kOp = Op::kReduceScatter;
  return submit(kOp, options,
                [&](Builder job) { job.add(only(outputs, kOp), list_if_any(inputs, kOp)); });
}

WorkPointer GroupBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return submit(Op::kReduceScatterTensor, options, [&](Builder job) { job.add(output, input); });
}

WorkPointer GroupBackend::reduce_scatter_tensor_coalesced(
    TorchTensors& outputs, TorchTensors& inputs, const c10d::ReduceScatterOptions& options) {
  return submit(Op::kReduceScatterTensor, options, [&](Builder job) {
    require_pairs(outputs.size(), inputs.size(), Op::kReduceScatterTensor);
    for (size_t index = 0; index < inputs.size(); ++index) job.add(outputs[index], inputs[index]);
  });
}

WorkPointer GroupBackend::alltoall(TorchTensors& outputs, TorchTensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  return submit(Op::kAllToAll, options, [&](Builder job) { job.add(outputs, inputs); });
}

WorkPointer GroupBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<int64_t>& output_splits,
                                        std::vector<int64_t>& input_splits,
                                        const c10d::AllToAllOptions& options) {
  return submit(Op::kAllToAllSingle, options, [&](Builder job) {
    Request& request = job.add(output, input);
    request.output_splits = output_splits;
    request.input_splits = input_splits;
  });
}

WorkPointer GroupBackend::barrier(const c10d::BarrierOptions& options) {
  return submit(Op::kBarrier, options, [](Builder job) { job.add({}); });
}

// Any barrier of ours names all the ranks that are late.
void GroupBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  barrier(blocking);
}

WorkPointer GroupBackend::send(TorchTensors& tensors, int destination, int tag) {
  return submit(Op::kSend, TransferOptions{destination, tag},
                [&](Builder job) { job.add({}, only(tensors, Op::kSend)); });
}

WorkPointer GroupBackend::recv(TorchTensors& tensors, int source, int tag) {
  return submit(Op::kRecv, TransferOptions{source, tag},
                [&](Builder job) { job.add(only(tensors, Op::kRecv)); });
}

WorkPointer GroupBackend::recvAnysource(TorchTensors& tensors, int tag) {
  return recv(tensors, DDP_ANY_SOURCE, tag);
}

}  // namespace ddpffi
