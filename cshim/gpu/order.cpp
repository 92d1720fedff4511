#include "gpu/order.h"

#include <atomic>
#include <cstdlib>
#include <map>
#include <set>

#include "base/process.h"
#include "gpu/polling.h"

namespace ddpffi {
namespace {

struct Places {
  uint64_t next = 0;
  std::set<uint64_t> taken;
  // By GPU.
  std::map<int32_t, std::weak_ptr<const Event>> last_kernels;
};

struct SideStreams {
  std::map<int32_t, Stream> for_nccl;
  std::map<int32_t, Stream> for_copies;
};

Stream side_stream_in(std::map<int32_t, Stream>& streams, int32_t device) {
  if (!streams.contains(device)) streams.emplace(device, cuda()->side_stream(device));
  return streams.at(device);
}

std::atomic<void (*)()> before_nccl_call{nullptr};

// The calls before it have timeouts of their own.
void issue_c10d_call(const std::function<void()>& call) {
  const NcclPlace place;
  poll_until(kForever, [&] { return place.is_first(); }, GpuBackoff{poll_interrupt});
  const auto last_kernels = ProcessWide<Places>::lock()->last_kernels;
  for (const auto& [device, kernel] : last_kernels) {
    if (const auto end = kernel.lock()) end->precede(cuda()->current_stream(device));
  }
  call();
}

}  // namespace

NcclPlace::NcclPlace() {
  static std::once_flag routed;
  std::call_once(routed, [] {
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
    cuda()->route_c10d_calls(issue_c10d_call);
  });
  if (const auto listener = before_nccl_call.load()) listener();
  auto places = ProcessWide<Places>::lock();
  number_ = places->next++;
  places->taken.insert(number_);
}

NcclPlace::~NcclPlace() { ProcessWide<Places>::lock()->taken.erase(number_); }

bool NcclPlace::is_first() const { return *ProcessWide<Places>::lock()->taken.begin() == number_; }

Stream nccl_stream(int32_t device) {
  return side_stream_in(ProcessWide<SideStreams>::lock()->for_nccl, device);
}

Stream copy_stream(int32_t device) {
  return side_stream_in(ProcessWide<SideStreams>::lock()->for_copies, device);
}

void note_nccl_kernel(const std::shared_ptr<const Event>& end) {
  ProcessWide<Places>::lock()->last_kernels[end->device] = end;
}

void listen_for_nccl_calls(void (*listener)()) { before_nccl_call = listener; }

}  // namespace ddpffi
