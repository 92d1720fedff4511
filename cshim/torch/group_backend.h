// c10d's Backend, over our groups.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/torch_work.h"

namespace ddpffi {

// Turns c10d's calls into requests. Some have two names since torch 2.14, where the newer one
// forwards to the one that is overridden here.
class GroupBackend : public c10d::Backend {
 public:
  explicit GroupBackend(const Group& group)
      : c10d::Backend(static_cast<int>(group.rank()), static_cast<int>(group.size())) {}

  const std::string getBackendName() const override { return "ddpffi"; }

  WorkPointer broadcast(TorchTensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPointer allreduce(TorchTensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPointer allreduce_sparse(TorchTensors& tensors,
                               const c10d::AllreduceOptions& options) override;
  WorkPointer allreduce_coalesced(TorchTensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override;
  WorkPointer reduce(TorchTensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPointer allgather(TorchTensorLists& outputs, TorchTensors& inputs,
                        const c10d::AllgatherOptions& options) override;
  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) override;
  WorkPointer allgather_coalesced(TorchTensorLists& outputs, TorchTensors& inputs,
                                  const c10d::AllgatherOptions& options) override;
  WorkPointer allgather_into_tensor_coalesced(TorchTensors& outputs, TorchTensors& inputs,
                                              const c10d::AllgatherOptions& options) override;
  WorkPointer gather(TorchTensorLists& outputs, TorchTensors& inputs,
                     const c10d::GatherOptions& options) override;
  WorkPointer gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                 const c10d::GatherOptions& options) DDPFFI_OVERRIDE_SINCE_2_14;
  WorkPointer scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                      const c10d::ScatterOptions& options) override;
  WorkPointer reduce_scatter(TorchTensors& outputs, TorchTensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override;
  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override;
  WorkPointer reduce_scatter_tensor_coalesced(TorchTensors& outputs, TorchTensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override;
  WorkPointer alltoall(TorchTensors& outputs, TorchTensors& inputs,
                       const c10d::AllToAllOptions& options) override;
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input,
                            std::vector<int64_t>& output_splits, std::vector<int64_t>& input_splits,
                            const c10d::AllToAllOptions& options) override;
  WorkPointer barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPointer send(TorchTensors& tensors, int destination, int tag) override;
  WorkPointer recv(TorchTensors& tensors, int source, int tag) override;
  WorkPointer recvAnysource(TorchTensors& tensors, int tag) override;

 protected:
  // One call of c10d's.
  struct Job {
    Op op = Op::kBarrier;
    bool blocking = false;
    Requests requests;
    // What its future holds.
    TorchTensors results;
    TorchTensorLists nested_results;
    // For torch's profiler and flight recorder. Only then are `inputs` listed.
    bool is_traced = false;
    TorchTensors inputs;
  };

  virtual c10::intrusive_ptr<TorchWork> perform(Job& job) = 0;
  virtual bool keeps_flight_log() const { return false; }
  // Returns the function that retires the entry.
  virtual std::function<void()> log_flight(const char* /*title*/, const Job& /*job*/) { return {}; }
  // Tells the peers of a collective whose arguments made no request.
  virtual void refuse(const std::string& reason) = 0;
  // Every error of a call leaves through here.
  [[noreturn]] virtual void raise(const Error& error) = 0;

 private:
  class Builder;

  WorkPointer perform_traced(Job& job);
  template <class CallOptions, class Fill>
  WorkPointer submit(Op op, const CallOptions& options, const Fill& fill);
};

}  // namespace ddpffi
