// Waiting for a GPU or for NCCL, neither of which wakes a waiting thread.
#pragma once

#include <functional>

#include "base/poll.h"

namespace ddpffi {

// For poll_until: spins for a millisecond, and then sleeps briefly. Every 10 ms it calls
// `poll_failures`, which may end the wait by throwing.
struct GpuBackoff {
  void sleep() {
    spin.expired() ? std::this_thread::sleep_for(Micros(50)) : std::this_thread::yield();
    if (!poll_failures || !next_poll.expired()) return;
    next_poll = Deadline(next_poll.timeout());
    poll_failures();
  }

  std::function<void()> poll_failures{};
  Deadline spin{Millis(1)};
  Deadline next_poll{Millis(10)};
};

}  // namespace ddpffi
