// Which GPUs there are, and whether they are enough.
#pragma once

#include "base/error.h"
#include "control/team.h"
#include "tensor/cuda.h"

namespace ddpffi {

// 0 in a CPU build, and without a driver.
int32_t gpu_count();
// Says why `user` cannot have any GPU, or not the one that it names.
Cuda& require_gpu(const char* user, std::optional<int64_t> device = std::nullopt);
// Refuses ranks that outnumber the GPUs that they share. Each gives the UUIDs, end to end, of those
// from which NCCL will take one for it, or nothing.
void require_enough_gpus(const Team& team, const std::string& own_choices, Watch& watch);

}  // namespace ddpffi
