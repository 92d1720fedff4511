// A communicator whose calls are made on a thread of its own.
//
// The caller's thread may be between an ncclGroupStart and an ncclGroupEnd of stock
// torch.distributed's, as in batch_isend_irecv. NCCL would report success there, and queue the
// kernel only at the group's end. A call can also block: an abort may wait for other kernels and
// for peers, and NCCL_COMM_BLOCKING=1 makes connecting wait for the peers.
#pragma once

#include "base/executor.h"
#include "base/future.h"
#include "tensor/cuda.h"

namespace ddpffi {

// Any thread may call these methods, and none of them waits for NCCL.
class NcclThread {
 public:
  ~NcclThread() { thread_.stop(Millis(0)); }

  void connect(const std::string& id, int32_t rank, int32_t size, int32_t device);
  // These two are those of Nccl, and must follow connect().
  bool is_ready();
  void issue(const NcclCall& call, Stream stream);
  // Starts the abort, unless it has started already. The three methods above throw from then on.
  void abort();
  bool is_idle() const { return thread_.idle(); }

 private:
  void require_open() const;
  void start_call(std::function<void(std::unique_ptr<Nccl>&)> call);

  std::mutex mutex_;
  bool is_aborted_ = false;
  // Shared with the thread, which may outlive this object.
  const std::shared_ptr<std::unique_ptr<Nccl>> nccl_ = std::make_shared<std::unique_ptr<Nccl>>();
  std::optional<Future<>> last_call_;
  Executor thread_{"ddpffi-nccl"};
};

}  // namespace ddpffi
