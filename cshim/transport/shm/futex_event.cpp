#include "transport/shm/futex_event.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ddpffi {

Spinning& FutexEvent::spinning_of_this_thread() {
  thread_local Spinning spinning;
  return spinning;
}

void FutexEvent::sleep(uint32_t epoch, Millis longest) {
  const timespec timeout{longest.count() / 1000, longest.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &timeout, nullptr, 0);
}

void FutexEvent::wake_sleepers() {
  ++epoch_;
  syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ddpffi
