#include "transport/shm/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ddpffi {

void Bell::Sleeper::sleep(Millis longest) const {
  const timespec timeout{longest.count() / 1000, longest.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &bell_.rings_, FUTEX_WAIT, rings_seen_, &timeout, nullptr, 0);
}

void Bell::wake_sleepers() {
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ddpffi
