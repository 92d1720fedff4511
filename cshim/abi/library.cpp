#include "abi/boundary.h"
#include "base/cgroup.h"
#include "base/waiting.h"
#include "base/warning.h"
#include "group/call_hook.h"
#include "group/open_groups.h"
#include "group/waits.h"
#include "store/launchers.h"
#include "tensor/kernels.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

const char* fact_about_library(std::string_view name) {
  if (name == "version") return DDPFFI_VERSION;
  if (name == "vector_level") return vector_level();
  require(name == "torch_version" || name == "backends", "unknown fact '", name,
          "': use version, torch_version, vector_level or backends");
  const TorchPlugin* torch = find_torch_plugin();
  if (name == "torch_version") return torch != nullptr ? torch->torch_release : "none";
  if (torch == nullptr) return "shm";
  return cuda() != nullptr && cuda()->has_nccl() ? "shm,gloo,nccl" : "shm,gloo";
}

template <class Set, class Function>
DdpError* set_callback(const Set& set, Function function, void* user_data, DdpRelease release) {
  return guard([&] {
    const auto callback = std::make_shared<RuntimeCallback<Function>>(function, user_data, release);
    set(function != nullptr ? callback : nullptr);
  });
}

}  // namespace

int32_t ddpffi_abi_version(void) { return DDP_ABI_VERSION; }

DdpError* ddpffi_check_torch(void) { return guard(find_torch_plugin); }

DdpError* ddpffi_info(const char* name, const char** value) {
  return returning(value, "value", [&] { return fact_about_library(text(name, "name")); });
}

DdpError* ddpffi_set_plugin_locator(DdpPluginLocator locator, void* user_data, DdpRelease release) {
  return guard([&] {
    const auto callback =
        std::make_shared<RuntimeCallback<DdpPluginLocator>>(locator, user_data, release);
    set_plugin_locator([callback](const char* name) -> std::string {
      const char* path = nullptr;
      if (DdpError* error = *callback ? (*callback)(name, &path) : nullptr)
        throw Error(*take(error));
      return path != nullptr ? path : "";
    });
  });
}

DdpError* ddpffi_set_interrupt_check(DdpInterruptCheck check, void* user_data, DdpRelease release) {
  return set_callback(set_interrupt_check, check, user_data, release);
}

DdpError* ddpffi_set_warning_handler(DdpWarningHandler handler, void* user_data,
                                     DdpRelease release) {
  return set_callback(set_warning_handler, handler, user_data, release);
}

DdpError* ddpffi_set_thread_order(DdpThreadOrder order, void* user_data, DdpRelease release) {
  return set_callback(set_thread_order, order, user_data, release);
}

DdpError* ddpffi_prepare_exit(int32_t exit_status) {
  return guard([&] {
    if (prepare_exit(exit_status)) fail(DDP_ERROR_ABORTED, "this process has lost pending work");
  });
}

DdpError* ddpffi_resource_limits(int64_t* cpus, int64_t* memory_bytes) {
  return guard([&] {
    int64_t& cores = required(cpus, "cpus");
    required(memory_bytes, "memory_bytes") = usable_memory();
    cores = usable_cores();
  });
}

DdpError* ddpffi_local_rank(int64_t* local_rank) {
  return guard([&] { required(local_rank, "local_rank") = launched_local_rank(); });
}

DdpError* ddpffi_launcher_serves_store(int64_t port, int32_t* serves) {
  return guard([&] {
    int32_t& result = required(serves, "serves");
    require(port >= 0 && port <= 65535, "a port must be 0 to 65535, but is ", port);
    result = launcher_serves_store_at(port) ? 1 : 0;
  });
}

DdpError* ddpffi_world_size(int64_t* world_size) {
  return guard([&] { required(world_size, "world_size") = launched_world_size(); });
}

DdpError* ddpffi_set_call_hook(DdpCallHook hook, void* user_data, DdpRelease release) {
  return set_callback(set_call_hook, hook, user_data, release);
}

DdpError* ddpffi_describe_waits(DdpBytes** json) {
  return returning(json, "json", [] {
    return new_handle<DdpBytes>(std::make_shared<std::string>(describe_waits().text()));
  });
}

DdpError* ddpffi_advance_timeouts(int64_t elapsed_ms) {
  return guard([&] { advance_running_time(Millis(elapsed_ms)); });
}
