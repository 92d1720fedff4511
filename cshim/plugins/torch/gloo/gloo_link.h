// c10d's ProcessGroupGloo, with waits that notice interrupts, timeouts and lost ranks.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/future.h"
#include "control/team.h"
#include "tensor/bytes.h"

namespace ddpffi {

// Bytes as a tensor that Gloo accepts.
at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type = at::kByte);

class GlooLink {
 public:
  using Devices = std::vector<std::shared_ptr<gloo::transport::Device>>;

  // Every rank of `team` calls. `threads` is the number of Gloo's worker threads, which only its
  // collectives need: sends and receives work with 0.
  GlooLink(Team team, WaitContext& waiter, c10::intrusive_ptr<c10d::Store> store,
           std::function<Devices()> make_devices, int threads);

  const Team& team() const { return team_; }
  c10d::Backend& backend() const { return *backend_; }
  // Gloo aborts the process if a message is larger than its receive.
  c10::intrusive_ptr<c10d::Work> post(bool sending, int64_t peer, int64_t tag, Bytes data) const;

  // Waits until `done` is ready. After an interrupt, a timeout or a failure, it fails the group,
  // closes all connections, calls `drain` and throws. `drain` must not return while Gloo may still
  // use the caller's memory.
  void await(const Future<>& done, WaitContext& waiter, WaitContext::Need need,
             const WaitContext::Missing& missing, const std::function<void()>& drain);
  // From any thread: makes every await() check the group's health now.
  void wake();
  // Fails the group with the likely cause of an error of Gloo's, and closes all connections.
  Error explain(const Error& gloo_error);
  void disconnect();
  // Keeps the backend from ever being destroyed, for when that would join a thread that is stuck.
  void leak() { [[maybe_unused]] const auto* leaked = c10::intrusive_ptr(backend_).release(); }

 private:
  const Team team_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::mutex mutex_;
  std::set<const Future<>*> awaited_;
};

}  // namespace ddpffi
