// ThreadSanitizer knows memory by its address, so it would miss every race between two mappings of
// one file. Linked with --wrap, these give all ranks of the process the same mapping.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace {

struct Mapping {
  void* address = nullptr;
  int users = 0;
};

std::mutex mutex;
std::map<ino_t, Mapping> mappings;

}  // namespace

// NOLINTBEGIN(*-reserved-identifier): the linker's names
extern "C" {

void* __real_mmap64(void* address, size_t size, int protection, int flags, int file, off_t offset);
int __real_munmap(void* address, size_t size);

void* __wrap_mmap64(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  struct stat status{};
  if (fstat(file, &status) != 0)
    return __real_mmap64(address, size, protection, flags, file, offset);
  const std::lock_guard lock(mutex);
  Mapping& mapping = mappings[status.st_ino];
  if (mapping.users++ == 0) {
    mapping.address = __real_mmap64(address, size, protection, flags, file, offset);
  }
  return mapping.address;
}

int __wrap_munmap(void* address, size_t size) {
  const std::lock_guard lock(mutex);
  const auto found =
      std::ranges::find(mappings, address, [](auto& of) { return of.second.address; });
  if (found != mappings.end()) {
    if (--found->second.users > 0) return 0;
    mappings.erase(found);
  }
  return __real_munmap(address, size);
}
}
// NOLINTEND(*-reserved-identifier)
