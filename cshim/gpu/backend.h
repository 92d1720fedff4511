// Runs a group's calls on GPU tensors, over NCCL or through CPU memory. A call follows the work on
// its caller's streams, runs on the library's own streams, and ends only when those have finished.
// So results are ready on every stream, and every wait can time out.
#pragma once

#include "collective/request.h"
#include "gpu/nccl_thread.h"
#include "gpu/order.h"
#include "gpu/watchdog.h"
#include "tensor/cuda.h"
#include "work/work.h"

namespace ddpffi {

// The state of one request on the GPUs.
struct GpuCall {
  ~GpuCall();

  // Recorded on the caller's stream of each GPU that the request uses.
  Events start;
  bool is_on_nccl = false;
  std::optional<NcclPlace> place;
  // These two are set while NCCL may be working on the request.
  std::vector<Stream> streams;
  std::vector<Tensor> held;
  // Recorded on `streams` once the request has been issued, and dropped once they have passed.
  Events end;
};

// Touches no GPU before a call needs one.
class GpuBackend {
 public:
  // NCCL connects at the first call that needs it, on `device` or else on that of its tensor.
  GpuBackend(Team team, bool uses_nccl, std::optional<int32_t> device)
      : team_(std::move(team)), uses_nccl_(uses_nccl), device_(device) {}
  ~GpuBackend() { copier_.stop(Millis(0)); }

  // Call on the caller's thread with a valid request. Sets `request.gpu` if it involves a GPU.
  void prepare(Request& request);
  // Issues an agreed asynchronous request to NCCL now, from the caller's thread, and returns its
  // `end` events, or else none. The caller must follow the last agreed request with a barrier.
  Events issue_if_agreed(const Request& request);
  // Call when the request is next in the group's sequence.
  void run(Transport& transport, Call& call, const Request& request);
  // Call once the request has ended, even if it failed or never ran.
  void settle(GpuCall& gpu);

  // Makes a prepared send or receive use CPU memory. For a receive, the result copies it back.
  Work::LastStep move_to_cpu(Request& request);
  void on_tick() { watchdog_.on_tick(); }
  // Call when the group has failed or lost a peer. It does not wait, and it ends NCCL's kernels
  // even if the threads that follow them are blocked in the driver.
  void on_trouble();
  // Call after the group has failed or closed.
  void close();

 private:
  std::vector<int32_t> devices_of(const Request& request) const;
  void wait_for_callers_streams(WaitContext& waiter, const GpuCall& gpu) const;
  void use_nccl(const std::function<void()>& body) const;
  bool nccl_is_ready();
  void wait_until_nccl_is_ready(WaitContext& waiter);
  std::optional<int32_t> nccl_device();
  int32_t connect(WaitContext& waiter, const Request& request);
  void issue(WaitContext& waiter, const Request& request);
  bool abort_nccl(const std::function<bool()>& is_quiet);

  const Team team_;
  const bool uses_nccl_;
  const std::optional<int32_t> device_;

  NcclThread nccl_;
  Watchdog watchdog_{team_};
  // Copies messages to GPUs. The thread that receives one must not block in the driver, because it
  // holds up the other messages, and may be the one that notices failures.
  Executor copier_{"ddpffi-gpu-copy"};
  // This must not be held during a wait, where a signal handler may close the group.
  std::mutex mutex_;
  // Set once NCCL has connected.
  std::optional<int32_t> nccl_device_;
  // For all the waits that follow an abort.
  Clock::time_point abort_deadline_ = Clock::time_point::max();
};

}  // namespace ddpffi
