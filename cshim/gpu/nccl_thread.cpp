#include "gpu/nccl_thread.h"

#include "base/error.h"

namespace ddpffi {

void NcclThread::require_open() const {
  if (is_aborted_) fail(DDP_ERROR_CLOSED, "NCCL is closed");
}

void NcclThread::start_call(std::function<void(std::unique_ptr<Nccl>&)> call) {
  thread_.add(
      last_call_.emplace().package([call = std::move(call), nccl = nccl_] { call(*nccl); }));
}

void NcclThread::connect(const std::string& id, int32_t rank, int32_t size, int32_t device) {
  const std::lock_guard lock(mutex_);
  require_open();
  start_call([=](auto& nccl) { nccl = cuda()->connect(id, rank, size, device); });
}

bool NcclThread::is_ready() {
  const std::lock_guard lock(mutex_);
  require_open();
  if (!last_call_ || !last_call_->is_ready()) return false;
  last_call_->get();
  return (*nccl_)->is_ready();
}

void NcclThread::issue(const NcclCall& call, Stream stream) {
  const std::lock_guard lock(mutex_);
  require_open();
  start_call([=](auto& nccl) { nccl->issue(call, stream); });
}

void NcclThread::abort() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_aborted_, true) || !last_call_) return;
  start_call([](auto& nccl) { nccl.reset(); });
}

}  // namespace ddpffi
