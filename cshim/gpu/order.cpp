#include "gpu/order.h"

#include <atomic>
#include <set>

#include "base/process.h"
#include "gpu/polling.h"
#include "tensor/cuda.h"

namespace ddpffi {
namespace {

struct Places {
  uint64_t next = 0;
  std::set<uint64_t> taken;
};

std::atomic<void (*)()> before_nccl_call{nullptr};

// The calls before it have timeouts of their own.
void issue_c10d_call(const std::function<void()>& call) {
  const NcclPlace place;
  poll_until(kForever, [&] { return place.is_first(); }, GpuBackoff{poll_interrupt});
  call();
}

}  // namespace

NcclPlace::NcclPlace() {
  static std::once_flag routed;
  std::call_once(routed, [] { cuda()->route_c10d_calls(issue_c10d_call); });
  if (const auto listener = before_nccl_call.load()) listener();
  auto places = ProcessWide<Places>::lock();
  number_ = places->next++;
  places->taken.insert(number_);
}

NcclPlace::~NcclPlace() { ProcessWide<Places>::lock()->taken.erase(number_); }

bool NcclPlace::is_first() const { return *ProcessWide<Places>::lock()->taken.begin() == number_; }

void listen_for_nccl_calls(void (*listener)()) { before_nccl_call = listener; }

}  // namespace ddpffi
