// CUDA and NCCL with no GPU. Memory is the host's, a stream is a thread that runs its queue late,
// and ranks are forked processes. It is as unforgiving as NCCL's rules allow: a process runs one
// NCCL kernel at a time, and a kernel waits for its peers until it is aborted. Kernels start in the
// order of issue only if NCCL_LAUNCH_ORDER_IMPLICIT was set at the first call. Otherwise the ranks
// prefer different communicators. While one thread empties the cache, the others' calls block.
#pragma once

#include "base/waiting.h"
#include "tensor/cuda.h"

namespace ddpffi::stand_in {

inline constexpr int32_t kGpus = 4;
// See exit_on_deadlock.
inline constexpr int kOrderDiffers = 3;

// Before the ranks are forked, and then in each.
void set_up_job();
void set_up_rank(int32_t rank, int32_t size);
// The job goes on with its first `size` ranks.
void resize_job(int32_t size);

void queue(Stream stream, std::function<void()> kernel, Millis delay = Millis(0));
// As cudaDeviceSynchronize, and as cudaFree does without being asked.
void synchronize_device();
// The cudaStream_t of a stream.
void* handle_of(Stream stream);

// A sum on stock torch.distributed's communicator, as SyncBatchNorm makes them. The current stream
// waits for it. Unless `is_seen`, the library is not told.
void stock_all_reduce(const Tensor& floats, bool is_seen = true);
// An asynchronous call on that communicator, which no stream waits for. Its kernel is that late.
void start_stock_call(Millis delay);
// Runs `body` between ncclGroupStart and ncclGroupEnd, as batch_isend_irecv does. This thread's
// NCCL calls succeed at once, but their kernels are queued only at the end.
void in_open_group(const std::function<void()>& body);

struct Counts {
  int connections = 0;
  int nccl_calls = 0;
  // Of the kernels that copy, fill and scale.
  int64_t launches = 0;
  int64_t elements_written = 0;
  int64_t bytes_in_use = 0;
};
Counts counts();
// The most bytes that were in use at once since the last call.
int64_t take_peak_bytes();
// Of the NCCL call with that number. Stock's is 0, and the others count up as they connect.
int communicator_of(int call);
// Communicators made from now on never finish connecting.
void stall_connections();
// From now on a communicator reports an error in place of launching its call.
void fail_nccl();
// Ends a rank whose kernel waits for a peer that runs another communicator's. Only for a job that
// aborts nothing, since an abort can end such a wait.
void exit_on_deadlock();

}  // namespace ddpffi::stand_in
