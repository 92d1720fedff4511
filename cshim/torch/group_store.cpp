#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "torch/attach.h"
#include "torch/c10d_store.h"

namespace ddpffi {

std::shared_ptr<Store> store_of_torch_group(const std::string& group_name) {
  try {
    return from_c10d_store(c10d::resolve_process_group(group_name)->getStore());
  } catch (const c10::Error&) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "no process group is registered as ", quote(group_name));
  }
}

}  // namespace ddpffi
