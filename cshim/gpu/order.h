// Communicators on one GPU can deadlock unless all ranks start their kernels in one order. So a
// process issues its calls, stock torch.distributed's too, in the order in which they were made.
//
// The GPU must keep that order as well. All our communicators share one stream, and a call of
// stock's waits for that stream. Ours follow a blocking call of stock's through the caller's
// stream. Only NCCL can make them follow an asynchronous one, so NCCL_LAUNCH_ORDER_IMPLICIT is set.
// That alone would not do, because NCCL reads it once, and stock may have made a call before.
#pragma once

#include "tensor/cuda.h"

namespace ddpffi {

// A call's place in that order, from when it is made until it has been issued or has failed.
class NcclPlace {
 public:
  NcclPlace();
  NcclPlace(const NcclPlace&) = delete;
  NcclPlace& operator=(const NcclPlace&) = delete;
  ~NcclPlace();

  bool is_first() const;

 private:
  uint64_t number_;
};

// The process's two streams on a GPU. Copies to and from CPU memory have their own, because a
// kernel of NCCL's may wait for a peer for as long as the timeout allows.
Stream nccl_stream(int32_t device);
Stream copy_stream(int32_t device);

// Call from the first place, with an event that follows the call on nccl_stream(). Stock's calls
// wait for it for as long as the caller holds it.
void note_nccl_kernel(const std::shared_ptr<const Event>& end);

// `listener` runs on the caller's thread before each place is given, and may make calls of its own.
void listen_for_nccl_calls(void (*listener)());

}  // namespace ddpffi
