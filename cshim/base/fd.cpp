#include "base/fd.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <unordered_set>

#include "base/error.h"
#include "base/process.h"

namespace ddpffi {
namespace {

struct OpenDescriptors {
  std::unordered_set<int> all;

  // Points the descriptors at /dev/null. If they were closed, the child could reuse their numbers,
  // and an inherited Fd would then close one of the child's files.
  void after_fork() const {
    const int placeholder = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (placeholder < 0) return;
    for (const int descriptor : all) dup3(placeholder, descriptor, O_CLOEXEC);
    close(placeholder);
  }
};

std::string describe_descriptor_limit() {
  return concat("the limit on open files (ulimit -n) is ", descriptor_limit());
}

}  // namespace

Fd::Fd(int descriptor, const std::string& action) : descriptor_(descriptor) {
  if (descriptor < 0 && errno == EMFILE) {
    throw system_error(EMFILE, {"cannot ", action, ": ", describe_errno(EMFILE), "; ",
                                describe_descriptor_limit()});
  }
  if (descriptor < 0) fail_errno(action);
  ProcessWide<OpenDescriptors>::lock()->all.insert(descriptor);
}

Fd::~Fd() {
  if (descriptor_ < 0) return;
  auto descriptors = ProcessWide<OpenDescriptors>::lock();
  descriptors->all.erase(descriptor_);
  close(descriptor_);
}

int64_t descriptor_limit() { return sysconf(_SC_OPEN_MAX); }

void require_spare_descriptors(int64_t count, const char* user) {
  std::vector<Fd> spare;
  while (std::ssize(spare) < count) {
    const int descriptor = eventfd(0, EFD_CLOEXEC);
    if (descriptor < 0 && errno == EMFILE) {
      throw system_error(EMFILE, {user, " needs ", count, " more file descriptors, but only ",
                                  spare.size(), " are left: ", describe_descriptor_limit()});
    }
    spare.emplace_back(descriptor, "open a file descriptor");
  }
}

}  // namespace ddpffi
