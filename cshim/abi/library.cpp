#include "abi/boundary.h"
#include "base/waiting.h"
#include "base/warning.h"
#include "group/open_groups.h"
#include "tensor/kernels.h"

using namespace ddpffi;
using namespace ddpffi::abi;

int32_t ddpffi_abi_version(void) { return DDP_ABI_VERSION; }

DdpError* ddpffi_check_torch(void) { return guard_without_torch(require_matching_torch); }

DdpError* ddpffi_info(const char* name, const char** value) {
  return guard_without_torch([&] {
    const std::string_view wanted = text(name, "name");
    const char*& result = required(value, "value");
    for (const auto& [known, fact] :
         {std::pair<const char*, const char*>{"version", DDPFFI_VERSION},
          {"torch_version", built_torch_release()},
          {"vector_level", vector_level()},
          {"backends", built_backends()}}) {
      if (wanted == known) {
        result = fact;
        return;
      }
    }
    fail(DDP_ERROR_INVALID_ARGUMENT, "unknown fact '", wanted,
         "': use version, torch_version, vector_level or backends");
  });
}

DdpError* ddpffi_set_interrupt_check(DdpInterruptCheck check, void* user_data, DdpRelease release) {
  return guard_without_torch([&] {
    auto callback = std::make_shared<InterruptCheck>(check, user_data, release);
    set_interrupt_check(check != nullptr ? callback : nullptr);
  });
}

DdpError* ddpffi_set_warning_handler(DdpWarningHandler handler, void* user_data,
                                     DdpRelease release) {
  return guard_without_torch([&] {
    auto callback = std::make_shared<WarningHandler>(handler, user_data, release);
    set_warning_handler(handler != nullptr ? callback : nullptr);
  });
}

DdpError* ddpffi_set_thread_order(DdpThreadOrder order, void* user_data, DdpRelease release) {
  return guard_without_torch([&] {
    auto callback = std::make_shared<ThreadOrder>(order, user_data, release);
    set_thread_order(order != nullptr ? callback : nullptr);
  });
}

DdpError* ddpffi_prepare_exit(int32_t exit_status) {
  return guard_without_torch([&] {
    if (prepare_exit(exit_status)) fail(DDP_ERROR_ABORTED, "this process has lost pending work");
  });
}
