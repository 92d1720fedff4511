#include "abi/boundary.h"
#include "group/create.h"
#include "group/open_groups.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* ddpffi_attach_torch_backend(const char* group_name, const DdpGroupOptions* options) {
  return ddpffi_attach_torch_subgroup(group_name, nullptr, 0, options);
}

DdpError* ddpffi_attach_torch_subgroup(const char* group_name, const int64_t* ranks, int64_t count,
                                       const DdpGroupOptions* options) {
  return guard([&] {
    const auto members = list(ranks, count, "ranks");
    torch_plugin().attach_backend(text(group_name, "group_name"),
                                  Ranks(members.begin(), members.end()),
                                  check_options(read_options(options)));
  });
}

DdpError* PG_attach_to_torch(DdpGroup* group, const char* group_name) {
  return guard([&] { torch_plugin().attach_group(text(group_name, "group_name"), lookup(group)); });
}

DdpError* ddpffi_drain_torch_backends(void) {
  return guard([] { prepare_exit(0); });
}

DdpError* Store_NewFromTorch(const char* group_name, DdpStore** store) {
  return returning(store, "store", [&] {
    return new_handle<DdpStore>(torch_plugin().store_of_group(text(group_name, "group_name")));
  });
}
