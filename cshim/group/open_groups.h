// The process's open groups, and what happens to them when it exits.
#pragma once

#include "group/group.h"

namespace ddpffi {

// Returns `group`, which the process's exit will close.
std::shared_ptr<Group> register_open_group(std::shared_ptr<Group> group);
std::vector<std::shared_ptr<Group>> open_groups();

// See ddpffi_prepare_exit. Returns whether this process has lost any work.
bool prepare_exit(int exit_status);

}  // namespace ddpffi
