#include "group/gpu.h"

#include <map>

namespace ddpffi {

void require_enough_gpus(const std::vector<std::string>& choices) {
  std::map<std::string_view, Ranks> rivals;
  for (int64_t rank = 0; rank < std::ssize(choices); ++rank) rivals[choices[rank]].push_back(rank);
  for (const auto& [gpus, ranks] : rivals) {
    const size_t count = gpus.size() / kGpuUuidSize;
    if (count == 0 || ranks.size() <= count) continue;
    throw Error(DDP_ERROR_UNSUPPORTED,
                Text("more ranks than GPUs: NCCL needs a GPU for each rank, but ",
                     name_ranks(ranks), " have ", count, count == 1 ? " GPU" : " GPUs",
                     " between them; give each its own, or share with the shm or gloo backend"),
                ranks);
  }
}

}  // namespace ddpffi
