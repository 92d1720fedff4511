// c10d's NCCL backend, which torch 2.16 replaces with another.
#pragma once

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace ddpffi {

using NcclBackend = c10d::ProcessGroupNCCL;

// The watchdog ends the process when a call fails, and is told of no call in blocking-wait mode.
// Otherwise only TORCH_NCCL_BLOCKING_WAIT sets that, and for every group of the process.
inline void keep_watchdog_out(NcclBackend& backend) {
  struct Access : NcclBackend {
    static constexpr auto blocking_wait() { return &Access::blockingWait_; }
  };
  backend.*Access::blocking_wait() = true;
}

}  // namespace ddpffi

#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

namespace ddpffi {

using NcclBackend = c10d::nccl2::ProcessGroupNCCL;

// This one takes the setting from the environment alone.
inline void keep_watchdog_out(NcclBackend& /*backend*/) {}

}  // namespace ddpffi
#endif
