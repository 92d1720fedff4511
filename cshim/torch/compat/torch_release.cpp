#include "torch/compat/torch_release.h"

#include <dlfcn.h>
#include <torch/version.h>

#include "base/error.h"
#include "tensor/cuda.h"

namespace ddpffi {
namespace {

// Looked up by name, because releases before 2.9 do not have it.
std::string loaded_torch_release() {
  const auto abi_version =
      reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"));
  if (abi_version == nullptr) return "older than 2.9";
  const uint64_t version = abi_version();
  return concat(version >> 56, '.', (version >> 48) & 0xff, '.', (version >> 40) & 0xff);
}

}  // namespace

const char* built_torch_release() { return TORCH_VERSION; }

const char* built_backends() {
  return cuda() != nullptr && cuda()->has_nccl() ? "shm,gloo,nccl" : "shm,gloo";
}

void require_matching_torch() {
  static const bool matches = loaded_torch_release() == built_torch_release();
  if (!matches) {
    fail(DDP_ERROR_UNSUPPORTED, "this libddpffi was built for torch ", built_torch_release(),
         ", but the loaded torch is ", loaded_torch_release(),
         ": rebuild it against that torch (`ddpffi build`)");
  }
}

}  // namespace ddpffi
