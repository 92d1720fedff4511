// CUDA and NCCL with no GPU. Memory is the host's, a stream is a thread that runs its queue late,
// and ranks are forked processes. It is as unforgiving as NCCL's rules allow: a process runs one
// NCCL kernel at a time in the order of issue, and a kernel waits for its peers until it is
// aborted.
#pragma once

#include "base/waiting.h"
#include "tensor/cuda.h"

namespace ddpffi::stand_in {

inline constexpr int32_t kGpus = 4;
// The exit status of a rank that issued an NCCL call in another order than a peer.
inline constexpr int kOrderDiffers = 3;

// Before the ranks are forked, and then in each.
void set_up_job();
void set_up_rank(int32_t rank, int32_t size);
// The job goes on with its first `size` ranks, whose earlier NCCL calls need not have been the
// same. All give the same `epoch`, counting from 1.
void resize_job(int32_t size, int epoch);

void queue(Stream stream, std::function<void()> kernel, Millis delay = Millis(0));
// As cudaDeviceSynchronize, and as cudaFree does without being asked.
void synchronize_device();
// The cudaStream_t of a stream.
void* handle_of(Stream stream);

// A sum on stock torch.distributed's communicator, as SyncBatchNorm makes them. The current stream
// waits for it. Unless `is_seen`, the library is not told.
void stock_all_reduce(const Tensor& floats, bool is_seen = true);

struct Counts {
  int connections = 0;
  int nccl_calls = 0;
};
Counts counts();
// Of the NCCL call with that number. Stock's is 0, and the others count up as they connect.
int communicator_of(int call);
// Communicators made from now on never finish connecting.
void stall_connections();

}  // namespace ddpffi::stand_in
