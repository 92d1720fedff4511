#include "group/gpu.h"

namespace ddpffi {

bool cuda_is_built() { return false; }

int64_t gpu_count() { return 0; }

void require_gpu(const char* user, std::optional<int64_t> /*device_id*/) {
  fail(DDP_ERROR_UNSUPPORTED, user,
       " needs CUDA, but this library was built without CUDA (`ddpffi info` says why)");
}

void set_current_gpu(int64_t device_id) { require_gpu("cuda_set_device", device_id); }

void empty_gpu_cache() { require_gpu("cuda_empty_cache"); }

std::string gpu_choices(const GroupOptions& /*options*/) { return ""; }

std::unique_ptr<GpuBackend> make_gpu_backend(const Team& /*team*/,
                                             const GroupOptions& /*options*/) {
  return nullptr;
}

}  // namespace ddpffi
