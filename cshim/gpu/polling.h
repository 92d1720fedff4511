// Waiting for a GPU or for NCCL, neither of which wakes anyone.
#pragma once

#include <functional>
#include <thread>

#include "base/waiting.h"

namespace ddpffi {

// Spins at first, and then naps. `look_around` may end the wait by throwing.
inline void poll_until(
    const std::function<bool()>& is_done, const std::function<void()>& look_around = [] {}) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point looked = start; !is_done();) {
    const Clock::time_point now = Clock::now();
    if (now - looked > Millis(10)) {
      looked = now;
      look_around();
    }
    if (now - start < Millis(1)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace ddpffi
