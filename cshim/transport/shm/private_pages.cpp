#include "transport/shm/private_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "base/process.h"

namespace ddpffi {
namespace {

// MAP_FAILED if there is no memory.
void* private_copy_of(Bytes pages) {
  void* copy =
      mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy != MAP_FAILED) std::memcpy(copy, pages.data(), pages.size());
  return copy;
}

bool replace_pages(Bytes pages, void* copy) {
  return copy != MAP_FAILED && mremap(copy, pages.size(), pages.size(),
                                      MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) != MAP_FAILED;
}

// The parent makes the copies, since it may write to the originals as soon as it has forked.
struct HeldParts {
  struct Part {
    Bytes pages;
    void* copy = MAP_FAILED;
  };
  std::map<std::byte*, Part> all;

  void before_fork() {
    for (auto& [address, part] : all) part.copy = private_copy_of(part.pages);
  }
  void after_fork_in_parent() {
    for (auto& [address, part] : all) {
      if (part.copy != MAP_FAILED) munmap(part.copy, part.pages.size());
    }
  }
  void after_fork() {
    for (auto& [address, part] : all) {
      if (!replace_pages(part.pages, part.copy)) mprotect(address, part.pages.size(), PROT_READ);
    }
    all.clear();
  }
};

}  // namespace

void make_private(Bytes bytes) noexcept {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  const Bytes pages(bytes.data() - before, (before + bytes.size() + page - 1) / page * page);
  replace_pages(pages, private_copy_of(pages));
}

std::shared_ptr<std::byte> copy_on_fork(Bytes part, std::shared_ptr<void> owner) {
  std::shared_ptr<std::byte> held(part.data(),
                                  [owner = std::move(owner)](std::byte* address) mutable {
                                    ProcessWide<HeldParts>::lock()->all.erase(address);
                                    owner.reset();
                                  });
  ProcessWide<HeldParts>::lock()->all[part.data()] = {part};
  return held;
}

}  // namespace ddpffi
