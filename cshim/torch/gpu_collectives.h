// Two ways to carry out a request on a device's tensors. Neither names CUDA, so both can be tested
// on the CPU. They work on the current streams, and the caller waits for those.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "collective/request.h"

namespace ddpffi {

// A request's tensors, copied to the host.
class HostCopy {
 public:
  HostCopy(const Request& original, int64_t rank);

  const Request& request() const { return request_; }
  // Copies what the call wrote to the original's outputs.
  void write_back() const;

 private:
  Request request_;
  // Each output that is written, and its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

// Whether NCCL gives this request the meaning that ddpffi.h promises. Ranks whose calls match get
// the same answer.
bool suits_nccl(const Request& request);

using WaitForWork = std::function<void(c10d::Work&)>;

// Takes a request that suits NCCL. Tensors that are not on `device` pass through it.
void run_on_backend(c10d::Backend& backend, c10::Device device, const WaitForWork& wait,
                    const Request& request);

}  // namespace ddpffi
