#include "abi/boundary.h"
#include "group/formation.h"
#include "group/lane.h"
#include "torch/attach.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* ddpffi_attach_torch_backend(const char* group_name, const DdpGroupOptions* options) {
  return guard([&] {
    attach_backend(std::string(text(group_name, "group_name")),
                   check_options(read_options(options)));
  });
}

DdpError* ddpffi_drain_torch_backends(void) { return guard_without_torch(Lane::drain_all); }

DdpError* Store_NewFromTorch(const char* group_name, DdpStore** store) {
  return guard([&] {
    DdpStore*& result = required(store, "store");
    result =
        new_handle<DdpStore>(store_of_torch_group(std::string(text(group_name, "group_name"))));
  });
}
