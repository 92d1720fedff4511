#include "torch/group_backend.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "group/formation.h"
#include "torch/aten.h"
#include "torch/attach.h"
#include "torch/c10d_store.h"

namespace ddpffi {
namespace {

// c10d marks an unset timeout with 0 or -1.
Millis timeout_from_c10d(Millis timeout, Millis fallback) {
  return timeout > Millis(0) ? std::min(timeout, kForever) : fallback;
}

// Torch would make a plain RuntimeError of our exception. A host that wants its own exceptions
// defines this operator to raise them, and torch carries those back to it.
[[noreturn]] void raise_as_host(const Error& error) {
  const auto op = c10::Dispatcher::singleton().findSchema({"ddpffi::raise_error", ""});
  if (op && !on_library_thread()) {
    const c10::impl::ForceDispatchKeyGuard without_modes({}, {});
    const ErrorFields& fields = error.fields();
    torch::jit::Stack stack{int64_t{fields.code}, error.what(),
                            fields.ranks,         fields.operation,
                            fields.is_bystander,  int64_t{fields.error_number}};
    op->callBoxed(stack);
  }
  throw error;
}

c10d::OpType op_type(Op op) {
  using enum c10d::OpType;
  // By Op.
  constexpr std::array kTypes = {BARRIER,   ALLREDUCE,       ALLREDUCE_COALESCED,
                                 BROADCAST, BROADCAST,       REDUCE,
                                 ALLGATHER, _ALLGATHER_BASE, GATHER,
                                 SCATTER,   REDUCE_SCATTER,  _REDUCE_SCATTER_BASE,
                                 ALLTOALL,  ALLTOALL_BASE,   SEND,
                                 RECV};
  static_assert(kTypes.size() == static_cast<size_t>(Op::kRecv) + 1);
  return kTypes[static_cast<size_t>(op)];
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
  Millis timeout{0};
  bool asyncOp = true;
};

}  // namespace

TorchWork::TorchWork(int rank, Op op, std::shared_ptr<ddpffi::Work> work, TorchTensors results,
                     std::shared_ptr<Lane> lane)
    : c10d::Work(rank, op_type(op)),
      op_(op),
      work_(std::move(work)),
      results_(std::move(results)),
      lane_(std::move(lane)) {}

std::exception_ptr TorchWork::exception() const {
  std::exception_ptr thrown;
  if (work_ && work_->is_completed()) {
    work_->on_completion([&](const Error* error) {
      if (error != nullptr) thrown = std::make_exception_ptr(*error);
    });
  }
  return thrown;
}

int TorchWork::sourceRank() const {
  require(work_ != nullptr, "only a receive has a source rank");
  return static_cast<int>(work_->sender());
}

bool TorchWork::wait(Millis timeout) {
  if (!work_) return true;
  const bool is_on_lane = lane_ && !is_point_to_point(op_);
  try {
    if (is_on_lane) lane_->catch_up_with(*work_);
    work_->wait(timeout_from_c10d(timeout, kForever));
  } catch (const Error& error) {
    if (lane_) raise_as_host(error);
    throw;
  }
  std::unique_lock lock(mutex_);
  const auto future = future_;
  lock.unlock();
  // It is completed a moment after the work, and clients read it as soon as this returns.
  if (future && is_on_lane) future->wait();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const auto future = future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  lock.unlock();
  const auto complete = [future, results = results_](const Error* error) {
    try {
      if (error != nullptr) {
        future->setError(std::make_exception_ptr(*error));
      } else {
        future->markCompleted(results);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // From a callback of the future, which has nobody to tell.
    }
  };
  if (work_) {
    work_->on_completion(complete);
  } else {
    complete(nullptr);
  }
  return future;
}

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
    return request;
  }

 private:
  static Tensor borrow(const at::Tensor& tensor, Access access) {
    require(tensor.defined(), "a torch tensor is undefined");
    return borrow_tensor(tensor, access);
  }

  Job& job_;
};

template <class CallOptions, class Fill>
WorkPointer GroupBackend::submit(Op op, const CallOptions& options, const Fill& fill) {
  try {
    Job job;
    job.op = op;
    job.blocking = !options.asyncOp;
    try {
      fill(Builder(job));
      for (Request& request : job.requests) {
        request.timeout = timeout_from_c10d(options.timeout, Millis(0));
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
    return perform(job);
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

namespace {

// The backend of a stock process group, which owns its group.
class StockBackend final : public GroupBackend {
 public:
  static c10::intrusive_ptr<c10d::Backend> form(const c10::intrusive_ptr<c10d::Store>& store,
                                                int64_t rank, int64_t size,
                                                const GroupOptions& options) {
    return c10::make_intrusive<StockBackend>(
        Lane::open(form_group(from_c10d_store(store), rank, size, options)));
  }

  explicit StockBackend(std::shared_ptr<Lane> lane)
      : GroupBackend(lane->group()),
        lane_(std::move(lane)),
        timeout_(lane_->group().options().timeout) {}
  ~StockBackend() override { lane_->close_later(); }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
  }
  void setTimeout(Millis timeout) override { timeout_ = timeout_from_c10d(timeout, kForever); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto self = std::ranges::find(ranks, rank_);
    if (self == ranks.end()) return nullptr;
    return merge(store, options, static_cast<int>(self - ranks.begin()),
                 static_cast<int>(ranks.size()));
  }
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    GroupOptions inherited = lane_->group().options();
    inherited.timeout = timeout_from_c10d(options->timeout, timeout_);
    try {
      return form(store, rank, size, inherited);
    } catch (const Error& error) {
      raise_as_host(error);
    }
  }

  void abort() override { lane_->abort(); }
  void shutdown() override {
    try {
      lane_->close();
    } catch (const Error& error) {
      raise_as_host(error);
    }
  }

 private:
  WorkPointer perform(Job& job) override {
    for (Request& request : job.requests) {
      request.ignores_shapes = true;
      if (request.timeout == Millis(0)) request.timeout = timeout_;
    }
    if (!is_point_to_point(job.op)) ++collectives_;
    if (job.blocking) {
      lane_->run(job.requests);
      return c10::make_intrusive<TorchWork>(rank_, job.op, nullptr, std::move(job.results));
    }
    return c10::make_intrusive<TorchWork>(rank_, job.op, lane_->start(std::move(job.requests)),
                                          std::move(job.results), lane_);
  }
  void refuse(const std::string& reason) override { lane_->refuse(reason); }
  [[noreturn]] void raise(const Error& error) override { raise_as_host(error); }

  const std::shared_ptr<Lane> lane_;
  std::atomic<Millis> timeout_;
  std::atomic<uint64_t> collectives_{0};
};

}  // namespace

void attach_backend(const std::string& group_name, const GroupOptions& options) {
  require(!options.join_stock && options.backend != "nccl" && !options.cuda_device,
          "the backend for torch.distributed takes CPU tensors, and needs all ranks to use it");
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  try {
    group = c10d::resolve_process_group(group_name);
  } catch (const c10::Error&) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "no process group is registered as '", group_name, "'");
  }
  constexpr auto kCustom = c10d::ProcessGroup::BackendType::CUSTOM;
  require(!group->hasBackends(), "the process group '", group_name, "' has a backend already");
  group->setBackend(
      c10::kCPU, kCustom,
      StockBackend::form(group->getStore(), group->getRank(), group->getSize(), options));
  group->setDefaultBackend(kCustom);
}

}  // namespace ddpffi
