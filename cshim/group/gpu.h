// CUDA: the devices, and a group's way with tensors on them. Includes no torch tensor header.
// A CUDA build has gpu_cuda.cpp behind this, and a CPU build has gpu_absent.cpp.
#pragma once

#include "collective/request.h"

namespace ddpffi {

struct GroupOptions;

bool cuda_is_built();
// 0 in a CPU build, and without a driver.
int64_t gpu_count();
// Says why `user` cannot have any GPU, or not the one that it names.
void require_gpu(const char* user, std::optional<int64_t> device_id = std::nullopt);
void set_current_gpu(int64_t device_id);
void empty_gpu_cache();

inline constexpr size_t kGpuUuidSize = 16;
// The UUIDs, end to end, of the GPUs from which NCCL will take one for this rank. Empty unless the
// options ask for NCCL or bind it to a GPU.
std::string gpu_choices(const GroupOptions& options);
// Refuses ranks that outnumber the choices that they share.
void require_enough_gpus(const std::vector<std::string>& choices);

// A call waits on the host for its caller's stream, works on a stream of the group's, and has ended
// only when that stream has. So results are ready on every stream, and every wait can time out.
class GpuBackend {
 public:
  virtual ~GpuBackend() = default;

  // On the caller's thread: refuses what cannot be done, and notes how far its streams have come.
  virtual void prepare(Request& request) = 0;
  // Carries out a prepared collective.
  virtual void run(Transport& transport, Call& call, const Request& request) = 0;
  // Turns a prepared send or receive into one of host memory. Returns what is left to do once that
  // has ended well.
  virtual std::function<void()> move_to_host(Request& request) = 0;
  // After the group has failed or left.
  virtual void close() = 0;
};

// Touches no GPU, so that a job on the CPU never does. Null in a CPU build.
std::unique_ptr<GpuBackend> make_gpu_backend(const Team& team, const GroupOptions& options);

}  // namespace ddpffi
