// c10d's Work, over ours.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "group/c10d_queue.h"
#include "plugins/torch/compat/releases.h"

namespace ddpffi {

using TorchTensors = std::vector<at::Tensor>;
using TorchTensorLists = std::vector<TorchTensors>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

c10d::OpType op_type(Op op);

// Torch would turn our exception into a plain RuntimeError. A runtime that wants its own exceptions
// defines the operator ddpffi::raise_error to raise them, and torch passes those on to it.
[[noreturn]] void raise_in_runtime(const Error& error);

// A call's entries in torch's profiler and flight recorder. end() acts only the first time.
// The profiler's event lasts from the start of the call's first request to the stop of its last.
class Span final : public RunObserver {
 public:
  ~Span() { end(); }

  static bool is_profiling();
  // Call it on the thread that is being profiled.
  void prepare_profiler_event(std::string title, const TorchTensors& inputs, size_t requests);
  void on_run() override;
  void on_stop() noexcept override;
  void on_end(std::function<void()> action) { action_ = std::move(action); }
  void end() noexcept;

 private:
  struct ProfilerEvent;

  std::mutex mutex_;
  std::shared_ptr<ProfilerEvent> event_;
  std::function<void()> action_;
};

class TorchWork final : public c10d::Work {
 public:
  // `work` is null if the call has succeeded already. `queue` is null unless c10d owns the group.
  TorchWork(int rank, Op op, std::shared_ptr<ddpffi::Work> work, TorchTensors results,
            std::shared_ptr<C10dQueue> queue = nullptr);
  ~TorchWork() override;
  // Ends when all of `parts` have, with the first error among them.
  static WorkPointer combine(int rank, std::vector<c10::intrusive_ptr<TorchWork>> parts,
                             std::shared_ptr<C10dQueue> queue);

  const std::shared_ptr<ddpffi::Work>& ours() const { return work_; }
  // These three must be called before the work is returned to torch.
  void end_with(const std::shared_ptr<Span>& span);
  void set_number(uint64_t number) { number_ = number; }
  // The future holds these in place of the results.
  void nest_results(TorchTensorLists lists) { nested_ = std::move(lists); }

  bool isCompleted() override { return !work_ || work_->is_completed(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  TorchTensors result() override { return results_; }
  uint64_t getSequencenumber() const override { return number_; }
  bool wait(Millis timeout) override;
  void synchronize() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  bool hasFutureResult() const DDPFFI_OVERRIDE_SINCE_2_16 { return true; }

 private:
  // Calls back when the work has ended. The callback must pass any error on to the program.
  void deliver_outcome_to(const ddpffi::Work::Callback& callback);
  void start_timeouts();

  const Op op_;
  const std::shared_ptr<ddpffi::Work> work_;
  const TorchTensors results_;
  const std::shared_ptr<C10dQueue> queue_;
  TorchTensorLists nested_;
  std::vector<c10::intrusive_ptr<TorchWork>> parts_;
  std::shared_ptr<Span> span_;
  uint64_t number_ = 0;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace ddpffi
