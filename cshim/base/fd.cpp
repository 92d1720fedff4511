#include "base/fd.h"

#include <fcntl.h>
#include <unistd.h>

#include <unordered_set>

#include "base/error.h"
#include "base/process.h"

namespace ddpffi {
namespace {

struct OpenDescriptors {
  std::unordered_set<int> all;

  // The numbers stay taken, so that an inherited Fd cannot close something of the child's.
  void after_fork() const {
    const int placeholder = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (placeholder < 0) return;
    for (const int descriptor : all) dup3(placeholder, descriptor, O_CLOEXEC);
    close(placeholder);
  }
};

}  // namespace

Fd::Fd(int descriptor, const std::string& action) : descriptor_(descriptor) {
  if (descriptor < 0) fail_errno(action);
  ProcessWide<OpenDescriptors>::lock()->all.insert(descriptor);
}

Fd::~Fd() {
  if (descriptor_ < 0) return;
  auto descriptors = ProcessWide<OpenDescriptors>::lock();
  descriptors->all.erase(descriptor_);
  close(descriptor_);
}

}  // namespace ddpffi
