// The backend that stock torch.distributed knows as "ddpffi".
#pragma once

#include "group/group.h"

namespace ddpffi {

// See ddpffi_attach_torch_subgroup.
void attach_backend(const std::string& group_name, const Ranks& global_ranks,
                    const GroupOptions& options);
// See PG_attach_to_torch.
void attach_group(const std::string& group_name, const std::shared_ptr<Group>& ours);

class Store;
// See Store_NewFromTorch.
std::shared_ptr<Store> store_of_torch_group(const std::string& group_name);

}  // namespace ddpffi
