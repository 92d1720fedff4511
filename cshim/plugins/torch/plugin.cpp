// The plug-in's entry point.
#include <dlfcn.h>
#include <torch/version.h>

#include "base/error.h"
#include "plugins/torch/functions.h"

using namespace ddpffi;

namespace {

// The function is looked up by name, because releases before 2.9 do not have it.
std::string loaded_torch_release() {
  const auto abi_version =
      reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"));
  if (abi_version == nullptr) return "older than 2.9";
  const uint64_t version = abi_version();
  return concat(version >> 56, '.', (version >> 48) & 0xff, '.', (version >> 40) & 0xff);
}

constexpr TorchPlugin kTable{
    .torch_release = TORCH_VERSION,
    .unwrap_tensor = unwrap_tensor,
    .borrow_tensor = borrow_tensor,
    .reference_tensor = reference_tensor,
    .note_overwritten = note_overwritten,
    .share_tensor = share_tensor,
    .copy_tensor = copy_tensor,
    .alias_tensor = alias_tensor,
    .all_reduce_sparse = all_reduce_sparse,
    .make_model_tensor = make_model_tensor,
    .check_every_backward = check_every_backward,
    .backward_keeps_graph = backward_keeps_graph,
    .arithmetic_hash = arithmetic_hash,
    .run_without_autograd = run_without_autograd,
    .start_profiler_event = start_profiler_event,
    .needs_dispatch = needs_dispatch,
    .run_dispatched = run_dispatched,
    .start_dispatched = start_dispatched,
    .attach_backend = attach_backend,
    .attach_group = attach_group,
    .store_of_group = store_of_group,
    .gloo = {[] { return std::string("torch's Gloo"); }, connect_gloo},
    .make_c10d_transport = make_c10d_transport,
    .make_c10d_p2p = make_c10d_p2p,
    .require_c10d_support = require_c10d_support,
};

}  // namespace

extern "C" [[gnu::visibility("default")]] const void* ddpffi_start_plugin() {
  // Another release may load without complaint and then corrupt the heap, because virtual tables
  // change between releases.
  if (loaded_torch_release() != TORCH_VERSION) {
    fail(DDP_ERROR_UNSUPPORTED, "the torch plug-in was built for torch " TORCH_VERSION,
         ", but the loaded torch is ", loaded_torch_release(),
         ": rebuild it against that torch (`ddpffi build`)");
  }
#ifdef USE_C10D_NCCL
  provide_cuda();
#endif
  return &kTable;
}
