// c10d's Backend and Work, over ours.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "group/lane.h"
#include "torch/compat/overrides.h"

namespace ddpffi {

using TorchTensors = std::vector<at::Tensor>;
using TorchTensorLists = std::vector<TorchTensors>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

class TorchWork final : public c10d::Work {
 public:
  // `work` is null for a call that has ended well. `lane` is that of a stock process group.
  TorchWork(int rank, Op op, std::shared_ptr<ddpffi::Work> work, TorchTensors results,
            std::shared_ptr<Lane> lane = nullptr);

  const std::shared_ptr<ddpffi::Work>& ours() const { return work_; }

  bool isCompleted() override { return !work_ || work_->is_completed(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  TorchTensors result() override { return results_; }
  bool wait(Millis timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const Op op_;
  const std::shared_ptr<ddpffi::Work> work_;
  const TorchTensors results_;
  const std::shared_ptr<Lane> lane_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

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
  };

  virtual WorkPointer perform(Job& job) = 0;
  // Tells the peers of a collective whose arguments made no request.
  virtual void refuse(const std::string& reason) = 0;
  // Every error of a call leaves through here.
  [[noreturn]] virtual void raise(const Error& error) = 0;

 private:
  class Builder;

  template <class CallOptions, class Fill>
  WorkPointer submit(Op op, const CallOptions& options, const Fill& fill);
};

}  // namespace ddpffi
