#include "base/cpu_quota.h"

#include <sys/stat.h>

#include <fstream>
#include <string>

namespace ddpffi {
namespace {

// Version 2 has both numbers in one file, and version 1 a file for each. No limit is "max" or -1.
void read_quota(const std::string& folder, std::vector<CpuQuota>& quotas) {
  int64_t time = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> time >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> time;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  struct stat status{};
  if (time > 0 && period > 0 && stat(folder.c_str(), &status) == 0) {
    quotas.push_back({static_cast<int64_t>(status.st_ino), 1000 * time / period});
  }
}

}  // namespace

std::vector<CpuQuota> cpu_quotas() {
  std::vector<CpuQuota> quotas;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    if (!controllers.empty() && (',' + controllers + ',').find(",cpu,") == std::string::npos)
      continue;
    const std::string root = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    if (path == "/") path.clear();
    for (; path.starts_with('/'); path.erase(path.rfind('/'))) read_quota(root + path, quotas);
    read_quota(root, quotas);
  }
  return quotas;
}

}  // namespace ddpffi
