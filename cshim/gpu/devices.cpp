#include "gpu/devices.h"

#include <cstdlib>
#include <map>

#include "base/variables.h"

namespace ddpffi {

int32_t gpu_count() {
  if (cuda() == nullptr) find_torch_plugin();
  return cuda() != nullptr ? cuda()->device_count() : 0;
}

Cuda& require_gpu(const char* user, std::optional<int64_t> device) {
  if (cuda() == nullptr) load_torch_plugin(user);
  Cuda* const gpus = cuda();
  if (gpus == nullptr) {
    fail(DDP_ERROR_UNSUPPORTED, user,
         " needs CUDA, but the torch plug-in was built without CUDA (`ddpffi info` says why)");
  }
  try {
    gpus->start();
  } catch (...) {
    fail(DDP_ERROR_UNSUPPORTED, user,
         " needs a CUDA GPU, but there is none: ", current_error().what());
  }
  const int32_t count = gpus->device_count();
  require(!device || (*device >= 0 && *device < count), user, ": there is no GPU ",
          device.value_or(0), "; the number of devices is ", count, ", so ids go from 0 to ",
          count - 1);
  return *gpus;
}

void require_enough_gpus(const Team& team, const std::string& own_choices, WaitContext& waiter) {
  // NCCL lets ranks share a GPU if this variable puts them on different hosts.
  const std::string host = untrimmed_variable("NCCL_HOSTID").value_or("");
  const std::vector<std::string> choices = team.all_gather(host + '\0' + own_choices, waiter);
  std::map<std::string_view, Ranks> rivals;
  for (int64_t rank = 0; rank < std::ssize(choices); ++rank) rivals[choices[rank]].push_back(rank);
  for (const auto& [choice, ranks] : rivals) {
    const size_t count = choice.substr(choice.find('\0') + 1).size() / Cuda::kUuidSize;
    if (count == 0 || ranks.size() <= count) continue;
    // Throwing fails the group, so first let every rank learn why. An abort may end this wait.
    try {
      team.all_gather("", waiter);
    } catch (const Error& error) {
      if (error.code() != DDP_ERROR_ABORTED) throw;
    }
    throw Error(DDP_ERROR_UNSUPPORTED,
                Text("more ranks than GPUs: NCCL needs a GPU for each rank, but ",
                     name_ranks(ranks), " have ", count, count == 1 ? " GPU" : " GPUs",
                     " between them; give each its own, or share with the shm or gloo backend"),
                ranks);
  }
}

}  // namespace ddpffi
