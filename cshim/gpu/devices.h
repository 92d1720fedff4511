// Which GPUs there are, and whether they are enough.
#pragma once

#include "base/error.h"
#include "control/team.h"
#include "tensor/cuda.h"

namespace ddpffi {

// 0 in a CPU build, and without a driver.
int32_t gpu_count();
// Throws, naming `user`, if there is no GPU or `device` is not one.
Cuda& require_gpu(const char* user, std::optional<int64_t> device = std::nullopt);
// Every rank calls. Throws if ranks outnumber the GPUs that they share. `own_choices` is the
// concatenated UUIDs of the GPUs that NCCL may use for this rank, and may be empty.
void require_enough_gpus(const Team& team, const std::string& own_choices, WaitContext& waiter);
// Every rank calls. A process issues one NCCL call at a time, so two ranks in one would wait for
// each other.
void require_process_for_each_rank(const Team& team, WaitContext& waiter);

}  // namespace ddpffi
