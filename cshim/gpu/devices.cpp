#include "gpu/devices.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "base/process.h"
#include "base/variables.h"

namespace ddpffi {
namespace {

// Every rank gives a text. Returns the ranks that gave each.
std::map<std::string, Ranks> ranks_by_text(const Team& team, const std::string& own,
                                           WaitContext& waiter) {
  std::map<std::string, Ranks> ranks;
  for (int64_t rank = 0; const std::string& text : team.all_gather(own, waiter)) {
    ranks[text].push_back(rank++);
  }
  return ranks;
}

// Throwing fails the group, so first let every rank learn why. An abort may end this wait.
[[noreturn]] void refuse_on_all_ranks(const Team& team, WaitContext& waiter, const Text& reason,
                                      const Ranks& ranks) {
  try {
    team.all_gather("", waiter);
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_ABORTED) throw;
  }
  throw Error(DDP_ERROR_UNSUPPORTED, reason, ranks);
}

}  // namespace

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
  // From release 2.30 on, this one lets them share it anyway. An older NCCL refuses by itself.
  const bool may_share =
      std::strtoll(variable("NCCL_MULTI_RANK_GPU_ENABLE").value_or("").c_str(), nullptr, 0) != 0;
  const auto rivals = ranks_by_text(team, host + '\0' + (may_share ? "" : own_choices), waiter);
  for (const auto& [choice, ranks] : rivals) {
    const size_t count = choice.substr(choice.find('\0') + 1).size() / Cuda::kUuidSize;
    if (count == 0 || ranks.size() <= count) continue;
    refuse_on_all_ranks(
        team, waiter,
        Text("more ranks than GPUs: NCCL needs a GPU for each rank, but ", name_ranks(ranks),
             " have ", count, count == 1 ? " GPU" : " GPUs",
             " between them; give each its own, or share with the shm or gloo backend"),
        ranks);
  }
}

void require_process_for_each_rank(const Team& team, WaitContext& waiter) {
  // A forked child inherits the token, and two hosts may use one process id.
  static const auto* const token = new std::string(random_token());
  for (const auto& [process, ranks] : ranks_by_text(team, concat(*token, getpid()), waiter)) {
    if (ranks.size() == 1) continue;
    refuse_on_all_ranks(
        team, waiter,
        Text("NCCL needs a process for each rank, but ", name_ranks(ranks),
             " are threads of one; give each its own, or use the shm or gloo backend"),
        ranks);
  }
}

}  // namespace ddpffi
