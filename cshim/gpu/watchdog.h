// Times out the threads that call CUDA, which cannot always do so themselves. Any such call can
// block in the driver, as when another thread's cudaFree waits for a kernel that waits for a peer.
#pragma once

#include <list>

#include "control/team.h"

namespace ddpffi {

// How long after a group's failure its calls still wait for the GPU to let go of their memory.
inline constexpr Millis kGpuAbortTimeout{2000};

class Watchdog {
 public:
  using GiveUp = std::function<void(const Error&)>;

  explicit Watchdog(Team team) : team_(std::move(team)) {}

  // If the result still exists kGpuAbortTimeout after `timeout`, the group fails. If it still
  // exists that long after any failure, or at close(), `give_up` is called, perhaps repeatedly.
  std::shared_ptr<void> watch(const char* what, Millis timeout, GiveUp give_up = nullptr);
  // Call often, from a thread that never calls CUDA.
  void on_tick();
  void close();

 private:
  struct Watch {
    const char* what;
    Millis timeout;
    GiveUp give_up;
    Deadline overdue{timeout + kGpuAbortTimeout};
    Deadline after_failure{kGpuAbortTimeout};
  };

  std::vector<std::shared_ptr<Watch>> all();

  const Team team_;
  std::mutex mutex_;
  std::list<std::weak_ptr<Watch>> watches_;
};

}  // namespace ddpffi
