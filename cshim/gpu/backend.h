// A group's way with tensors on GPUs: over NCCL, or through the host's memory. A call comes after
// its caller's streams, works on streams of the group's, and has ended only when those have. So
// results are ready on every stream, and every wait can time out.
#pragma once

#include <map>

#include "collective/request.h"
#include "gpu/order.h"
#include "tensor/cuda.h"

namespace ddpffi {

// A request's progress.
struct GpuCall {
  GpuCall() = default;
  GpuCall(const GpuCall&) = delete;
  GpuCall& operator=(const GpuCall&) = delete;
  ~GpuCall();

  // On the caller's stream of each GPU that it touches.
  Events start;
  bool is_on_nccl = false;
  std::optional<NcclPlace> place;
  // While NCCL may be at work on it.
  std::vector<Stream> streams;
  std::vector<Tensor> held;
  // On those streams, once it has been issued.
  Events end;
};

// Touches no GPU before a call needs one.
class GpuBackend {
 public:
  // NCCL connects at the first call that needs it, on `device` or else on that of its tensor.
  GpuBackend(Team team, bool uses_nccl, std::optional<int32_t> device)
      : team_(std::move(team)), uses_nccl_(uses_nccl), device_(device) {}

  // On the caller's thread, for a valid request: sets its `gpu` if it has to do with one.
  void prepare(Request& request);
  // Next, for work: if the ranks need not compare it, NCCL gets it now, from the caller's thread.
  // Returns its `end`, if so. The caller of agreed requests must follow the last with a barrier.
  Events issue_if_agreed(const Request& request);
  // In its turn.
  void run(Transport& transport, Call& call, const Request& request);
  // After its turn, however that went, and even if it never came.
  void settle(GpuCall& gpu);

  // Turns a prepared send or receive into one of host memory. Returns what is left to do once that
  // has ended well.
  std::function<void()> move_to_host(Request& request);
  // After the group has failed or left.
  void close();

 private:
  std::vector<int32_t> devices_of(const Request& request) const;
  std::vector<Stream> side_streams(const GpuCall& gpu, std::optional<int32_t> first = {});
  void wait_for_callers_streams(Watch& watch, const GpuCall& gpu) const;
  // Under the lock.
  Nccl& nccl() const;
  void use_nccl(const std::function<void(Nccl&)>& body);
  bool nccl_is_ready();
  void wait_until_nccl_is_ready(Watch& watch);
  int32_t connect(Watch& watch, const Request& request);
  void issue(Watch& watch, const Request& request);
  bool abort_nccl(const std::function<bool()>& is_quiet);

  const Team team_;
  const bool uses_nccl_;
  const std::optional<int32_t> device_;

  // Never held in a wait, where a signal handler may close the group.
  std::mutex mutex_;
  std::map<int32_t, Stream> streams_;
  std::unique_ptr<Nccl> nccl_;
  // Set once it has connected.
  std::optional<int32_t> nccl_device_;
  // For all the waits that follow an abort.
  Clock::time_point end_of_patience_ = Clock::time_point::max();
  const std::shared_ptr<std::atomic<bool>> is_aborting_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace ddpffi
