// The limits that cgroups put on this process's CPU time, as in a container.
#pragma once

#include <cstdint>
#include <vector>

namespace ddpffi {

struct CpuQuota {
  // Equal for the processes of a host that share the quota.
  int64_t cgroup;
  // 1000 for each core's worth.
  int64_t millicores;
};

// Of this process's cgroup and of those above it.
std::vector<CpuQuota> cpu_quotas();

}  // namespace ddpffi
