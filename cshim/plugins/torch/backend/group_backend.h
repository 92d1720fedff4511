// c10d's Backend, over our groups.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "plugins/torch/backend/torch_work.h"
#include "plugins/torch/tensor/aten.h"

namespace ddpffi {

// Turns c10d's calls into requests. Some have two names since torch 2.14, where the newer one
// forwards to the one that is overridden here.
class GroupBackend : public c10d::Backend {
 public:
  explicit GroupBackend(const Group& group)
      : c10d::Backend(static_cast<int>(group.rank()), static_cast<int>(group.size())) {}

  const std::string getBackendName() const override { return "ddpffi"; }

  WorkPointer broadcast(TorchTensors& tensors, const c10d::BroadcastOptions& options) override {
    return submit(Op::kBroadcast, options,
                  [&](Builder job) { job.add(tensors).root_tensor = options.rootTensor; });
  }

  WorkPointer allreduce(TorchTensors& tensors, const c10d::AllreduceOptions& options) override {
    return submit(Op::kAllReduce, options, [&](Builder job) { job.add(tensors); });
  }

  WorkPointer allreduce_sparse(TorchTensors& tensors,
                               const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPointer allreduce_coalesced(TorchTensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override {
    return submit(Op::kAllReduceCoalesced, options, [&](Builder job) { job.add(tensors); });
  }

  WorkPointer reduce(TorchTensors& tensors, const c10d::ReduceOptions& options) override {
    return submit(Op::kReduce, options, [&](Builder job) { job.add(job.only(tensors)); });
  }

  WorkPointer allgather(TorchTensorLists& outputs, TorchTensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return submit(Op::kAllGather, options,
                  [&](Builder job) { job.add(job.list_if_any(outputs), job.only(inputs)); });
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    return submit(Op::kAllGatherIntoTensor, options, [&](Builder job) { job.add(output, input); });
  }

  WorkPointer allgather_coalesced(TorchTensorLists& outputs, TorchTensors& inputs,
                                  const c10d::AllgatherOptions& options) override {
    // outputs[r][i] receives rank r's inputs[i].
    return submit(Op::kAllGather, options, [&](Builder job) {
      for (size_t index = 0; index < inputs.size(); ++index) {
        TorchTensors column;
        for (const TorchTensors& row : outputs) {
          job.require_pairs(row, inputs);
          column.push_back(row[index]);
        }
        job.add(column, inputs[index]);
      }
      job.nest_results(outputs);
    });
  }

  WorkPointer allgather_into_tensor_coalesced(TorchTensors& outputs, TorchTensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    return submit(Op::kAllGatherIntoTensor, options,
                  [&](Builder job) { job.add_pairs(outputs, inputs); });
  }

  WorkPointer gather(TorchTensorLists& outputs, TorchTensors& inputs,
                     const c10d::GatherOptions& options) override {
    return submit(Op::kGather, options,
                  [&](Builder job) { job.add(job.list_if_any(outputs), job.only(inputs)); });
  }

  WorkPointer gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                 const c10d::GatherOptions& options) DDPFFI_OVERRIDE_SINCE_2_14 {
    return submit(Op::kGather, options, [&](Builder job) {
      TorchTensors parts;
      if (rank_ == options.rootRank) {
        const bool by_rows = output.dim() > 0 && output.size(0) % size_ == 0;
        parts = (by_rows ? output.detach() : output.detach().view(-1)).tensor_split(size_);
      }
      job.add(parts, input);
    });
  }

  WorkPointer scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                      const c10d::ScatterOptions& options) override {
    return submit(Op::kScatter, options,
                  [&](Builder job) { job.add(job.only(outputs), job.list_if_any(inputs)); });
  }

  WorkPointer reduce_scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    return submit(Op::kReduceScatter, options,
                  [&](Builder job) { job.add(job.only(outputs), job.list_if_any(inputs)); });
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return submit(Op::kReduceScatterTensor, options, [&](Builder job) { job.add(output, input); });
  }

  WorkPointer reduce_scatter_tensor_coalesced(TorchTensors& outputs, TorchTensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    return submit(Op::kReduceScatterTensor, options,
                  [&](Builder job) { job.add_pairs(outputs, inputs); });
  }

  WorkPointer alltoall(TorchTensors& outputs, TorchTensors& inputs,
                       const c10d::AllToAllOptions& options) override {
    return submit(Op::kAllToAll, options, [&](Builder job) { job.add(outputs, inputs); });
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_splits, std::vector<int64_t>& input_splits,
                            const c10d::AllToAllOptions& options) override {
    return submit(Op::kAllToAllSingle, options, [&](Builder job) {
      Request& request = job.add(output, input);
      request.output_splits = output_splits;
      request.input_splits = input_splits;
    });
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    return submit(Op::kBarrier, options, [](Builder job) { job.add({}); });
  }

  // Every barrier of ours names all the ranks that are late, so `wait_all_ranks` changes nothing.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    c10d::BarrierOptions blocking = options;
    blocking.asyncOp = false;
    barrier(blocking);
  }

  WorkPointer send(TorchTensors& tensors, int destination, int tag) override {
    return submit(Op::kSend, TransferOptions{destination, tag},
                  [&](Builder job) { job.add({}, job.only(tensors)); });
  }

  WorkPointer recv(TorchTensors& tensors, int source, int tag) override {
    return submit(Op::kRecv, TransferOptions{source, tag},
                  [&](Builder job) { job.add(job.only(tensors)); });
  }

  WorkPointer recvAnysource(TorchTensors& tensors, int tag) override {
    return recv(tensors, DDP_ANY_SOURCE, tag);
  }

 protected:
  // One call of c10d's.
  struct Job {
    Op op = Op::kBarrier;
    bool blocking = false;
    Requests requests;
    // What its future holds.
    TorchTensors results;
    TorchTensorLists nested_results;
    // Set if torch's profiler or flight recorder is on. Only then is `inputs` filled.
    bool is_traced = false;
    TorchTensors inputs;
  };

  virtual c10::intrusive_ptr<TorchWork> perform(Job& job) = 0;
  virtual bool uses_flight_recorder() const { return false; }
  // Returns the function that retires the entry.
  virtual std::function<void()> record_entry(const char* /*title*/, const Job& /*job*/) {
    return {};
  }
  // Tells the peers that this rank's arguments for a collective were invalid.
  virtual void refuse(const std::string& reason) = 0;
  // Every error of a call leaves through here.
  [[noreturn]] virtual void raise(const Error& error) = 0;

 private:
  // In c10d's options, -1 is no timeout and 0 one that has run out. In a request, 0 is none.
  static Millis request_timeout(Millis timeout) {
    return timeout < Millis(0) ? Millis(0) : std::clamp(timeout, Millis(1), kForever);
  }

  // Returns the name that Gloo gives this call in torch's profiler and flight recorder.
  static const char* title_of(const Request& request) {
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

  static double premul_factor_of(const c10d::ReduceOp& op) {
    const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
    require(factor != nullptr, "PREMUL_SUM needs a factor");
    return factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                           : factor->double_factor;
  }

  // c10d has no options struct for sends and receives, so this stands in for one.
  struct TransferOptions {
    int64_t rootRank = 0;
    int64_t tag = 0;
    Millis timeout{-1};
    bool asyncOp = true;
  };

  // Adds requests to a job.
  class Builder {
   public:
    explicit Builder(Job& job) : job_(job) {}

    Request& add(at::TensorList outputs, at::TensorList inputs = {}) {
      Request& request = job_.requests.emplace_back(job_.op);
      for (const at::Tensor& tensor : outputs) {
        request.outputs.push_back(borrow(tensor, Access::kWrite));
      }
      for (const at::Tensor& tensor : inputs)
        request.inputs.push_back(borrow(tensor, Access::kRead));
      const at::TensorList results = job_.op == Op::kSend ? inputs : outputs;
      job_.results.insert(job_.results.end(), results.begin(), results.end());
      if (job_.is_traced) {
        const at::TensorList read = inputs.empty() ? outputs : inputs;
        job_.inputs.insert(job_.inputs.end(), read.begin(), read.end());
      }
      return request;
    }

    void add_pairs(const TorchTensors& outputs, const TorchTensors& inputs) {
      require_pairs(outputs, inputs);
      for (size_t index = 0; index < inputs.size(); ++index) add(outputs[index], inputs[index]);
    }

    void require_pairs(const TorchTensors& outputs, const TorchTensors& inputs) const {
      require(outputs.size() == inputs.size(), op_name(job_.op), ": got ", outputs.size(),
              " outputs for ", inputs.size(), " inputs");
    }

    // c10d's signatures take lists, since a process could once pass a tensor for each of its
    // devices.
    template <class Item>
    const Item& only(const std::vector<Item>& items) const {
      require(items.size() == 1, op_name(job_.op),
              ": needs one tensor or list on each rank, but got ", items.size());
      return items[0];
    }

    at::TensorList list_if_any(const TorchTensorLists& lists) const {
      return lists.empty() ? at::TensorList() : only(lists);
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

  WorkPointer perform_traced(Job& job) {
    std::shared_ptr<Span> span;
    if (job.is_traced && !job.requests.empty()) {
      span = std::make_shared<Span>();
      const char* title = title_of(job.requests[0]);
      span->prepare_profiler_event(concat("ddpffi:", title), job.inputs, job.requests.size());
      if (is_point_to_point(job.op)) {
        span->on_run();
      } else {
        for (Request& request : job.requests) request.observer = span;
        if (uses_flight_recorder()) span->on_end(record_entry(title, job));
      }
    }
    auto work = perform(job);
    work->nest_results(std::move(job.nested_results));
    if (span) work->end_with(span);
    return work;
  }

  template <class CallOptions, class Fill>
  WorkPointer submit(Op op, const CallOptions& options, const Fill& fill) {
    try {
      Job job;
      job.op = op;
      job.blocking = !options.asyncOp;
      job.is_traced = uses_flight_recorder() || Span::is_profiling();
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
};

}  // namespace ddpffi
