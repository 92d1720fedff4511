// The limits that cgroups put on this process, as in a container. Those of its own cgroup and of
// every ancestor apply, in version 1 and version 2.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace ddpffi {

struct CpuQuota {
  auto fields() { return std::tie(cgroup, millicores); }
  // Equal for the processes of a host that share the quota.
  int64_t cgroup;
  // 1000 for each core's worth.
  int64_t millicores;
};

std::vector<CpuQuota> cpu_quotas();
// The cores that the affinity mask and the quotas allow, rounded up. At least 1.
int64_t usable_cores();
// The least of the physical memory and the cgroups' limits, in bytes.
int64_t usable_memory();

}  // namespace ddpffi
