#include "base/cgroup.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "base/text.h"

namespace ddpffi {
namespace {

bool has_controller(const std::string& list, const std::string& controller) {
  return (',' + list + ',').find(',' + controller + ',') != std::string::npos;
}

std::ifstream numbers_in(const std::string& path) { return in_classic_locale(std::ifstream(path)); }

// mountinfo writes a space or a backslash in a path as a backslash and three octal digits.
std::string unescape_mount_path(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    const auto byte = std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8);
    path.replace(at, 4, 1, static_cast<char>(byte));
  }
  return path;
}

// The folders of this process's cgroups and their ancestors that may have files of `controller`.
// They are keyed by device and inode, since a hierarchy may be mounted more than once.
std::map<std::pair<dev_t, ino_t>, std::string> cgroup_folders(const std::string& controller) {
  std::map<std::string, std::string> own_paths;  // By the type of file system.
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                              std::getline(memberships, controllers, ':') &&
                                              std::getline(memberships, path);) {
    if (controllers.empty()) own_paths["cgroup2"] = path;
    if (has_controller(controllers, controller)) own_paths["cgroup"] = path;
  }

  std::map<std::pair<dev_t, ino_t>, std::string> folders;
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line, skipped, root, point, type, options; std::getline(mounts, line);) {
    const size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> point;
    std::istringstream(line.substr(dash + 3)) >> type >> skipped >> options;
    if (type == "cgroup" && !has_controller(options, controller)) continue;
    // A container's mount may show only the part of the hierarchy that is below `root`.
    root = root == "/" ? "" : unescape_mount_path(root);
    const std::string path = own_paths[type] + '/';
    if (!path.starts_with(root + '/')) continue;
    for (size_t end = root.size(); end != std::string::npos; end = path.find('/', end + 1)) {
      const std::string folder =
          unescape_mount_path(point) + path.substr(root.size(), end - root.size());
      struct stat status{};
      if (stat(folder.c_str(), &status) == 0) folders[{status.st_dev, status.st_ino}] = folder;
    }
  }
  return folders;
}

}  // namespace

std::vector<CpuQuota> cpu_quotas() {
  std::vector<CpuQuota> quotas;
  for (const auto& [id, folder] : cgroup_folders("cpu")) {
    // Version 2 has both numbers in one file, and version 1 a file for each. No limit is max or -1.
    int64_t time = 0;
    int64_t period = 0;
    if (!(numbers_in(folder + "/cpu.max") >> time >> period)) {
      numbers_in(folder + "/cpu.cfs_quota_us") >> time;
      numbers_in(folder + "/cpu.cfs_period_us") >> period;
    }
    if (time > 0 && period > 0) {
      quotas.push_back({static_cast<int64_t>(id.second), 1000 * time / period});
    }
  }
  return quotas;
}

int64_t usable_cores() {
  std::array<cpu_set_t, 8> mask{};  // One holds 1,024 CPUs, and Linux allows 8,192.
  sched_getaffinity(0, sizeof mask, mask.data());
  int64_t cores = CPU_COUNT_S(sizeof mask, mask.data());
  for (const CpuQuota& quota : cpu_quotas())
    cores = std::min(cores, (quota.millicores + 999) / 1000);
  return std::max<int64_t>(cores, 1);
}

int64_t usable_memory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& [id, folder] : cgroup_folders("memory")) {
    for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
      if (int64_t limit = 0; numbers_in(folder + file) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace ddpffi
