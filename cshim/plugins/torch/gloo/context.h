// Torch's Gloo, through c10d's ProcessGroupGloo, since torch ships no headers for Gloo itself.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "loader/gloo_engine.h"
#include "tensor/bytes.h"

namespace ddpffi {

// Bytes as a tensor that Gloo accepts.
at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type = at::kByte);

class TorchGlooContext final : public GlooContext {
 public:
  using Devices = std::vector<std::shared_ptr<gloo::transport::Device>>;

  // `threads` is the number of Gloo's worker threads, which only its collectives need.
  TorchGlooContext(const GlooSetup& setup, Devices devices, int threads);

  std::unique_ptr<GlooTransfer> post(bool is_send, int64_t peer, int32_t slot, Bytes data) override;
  // The same, but a receive's peer may be DDP_ANY_SOURCE.
  c10::intrusive_ptr<c10d::Work> post_work(bool is_send, int64_t peer, int32_t slot, Bytes data);

  c10d::Backend& backend() const { return *backend_; }
  // Keeps the backend from ever being destroyed, for when that would join a thread that is stuck.
  void leak() { [[maybe_unused]] const auto* leaked = c10::intrusive_ptr(backend_).release(); }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace ddpffi
