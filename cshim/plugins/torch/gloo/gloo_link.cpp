#include "plugins/torch/gloo/gloo_link.h"

#include <ATen/ops/from_blob.h>

#include "base/scope_exit.h"

namespace ddpffi {

at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type) {
  // Gloo takes a null pointer for a missing buffer.
  static std::max_align_t nothing;
  return at::from_blob(bytes.empty() ? static_cast<void*>(&nothing) : bytes.data(),
                       {static_cast<int64_t>(bytes.size() / c10::elementSize(type))},
                       at::TensorOptions(type));
}

// Gloo's constructor cannot be interrupted, so it runs on a thread that can be abandoned. The
// threads that Gloo starts inherit that thread's mask, which blocks all signals.
GlooLink::GlooLink(Team team, WaitContext& waiter, c10::intrusive_ptr<c10d::Store> store,
                   std::function<Devices()> make_devices, int threads)
    : team_(std::move(team)) {
  // Gloo aborts the process if it runs out of descriptors. It needs a socket for each peer, a
  // listener, an epoll, and a few more while it sets those up.
  require_spare_descriptors(team_.size() + 5, "connecting Gloo");
  // Our own timeout must expire before Gloo's, because only ours can name the late ranks.
  const Millis timeout = waiter.timeout() + std::chrono::seconds(5);
  Future<c10::intrusive_ptr<c10d::Backend>> result;
  result.start("ddpffi-gloo",
               [store = std::move(store), make_devices = std::move(make_devices), timeout, threads,
                rank = static_cast<int>(team_.rank()), size = static_cast<int>(team_.size())] {
                 auto options = c10d::ProcessGroupGloo::Options::create(timeout);
                 options->devices = make_devices();
                 options->threads = threads;
                 return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
               });
  while (!result.wait_for(waiter.next_sleep())) {
    waiter.check(team_, WaitContext::kWholeTeam, [&] { return team_.others(); });
  }
  try {
    backend_ = result.get();
  } catch (...) {
    const Error error = current_error();
    throw error.code() == DDP_ERROR_SYSTEM ? error : team_.health().await_cause().value_or(error);
  }
}

c10::intrusive_ptr<c10d::Work> GlooLink::post(bool sending, int64_t peer, int64_t tag,
                                              Bytes data) const {
  std::vector tensors{wrap_for_gloo(data)};
  const auto slot = static_cast<int>(tag);
  if (sending) return backend_->send(tensors, static_cast<int>(peer), slot);
  if (peer == DDP_ANY_SOURCE) return backend_->recvAnysource(tensors, slot);
  return backend_->recv(tensors, static_cast<int>(peer), slot);
}

void GlooLink::await(const Future<>& done, WaitContext& waiter, WaitContext::Need need,
                     const WaitContext::Missing& missing, const std::function<void()>& drain) {
  try {
    std::unique_lock lock(mutex_);
    awaited_.insert(&done);
    lock.unlock();
    const ScopeExit forget([&] {
      const std::lock_guard again(mutex_);
      awaited_.erase(&done);
    });
    while (!done.wait_for(waiter.next_sleep())) {
      waiter.check(team_, need, [&] { return done.is_ready() ? Ranks() : missing(); });
    }
  } catch (...) {
    // Tell the peers the cause first, or they would blame this rank for the closed connections.
    const Error error = team_.peer_table().fail(current_error());
    disconnect();
    drain();
    throw Error(error);
  }
}

void GlooLink::wake() {
  for (const std::lock_guard lock(mutex_); const Future<>* done : awaited_) done->wake();
}

Error GlooLink::explain(const Error& gloo_error) {
  const Error unexplained(DDP_ERROR_PEER_LOST, {"Gloo failed: ", gloo_error.text()});
  Error error = team_.peer_table().fail(gloo_error.code() == DDP_ERROR_SYSTEM
                                            ? gloo_error
                                            : team_.health().await_cause().value_or(unexplained));
  disconnect();
  return error;
}

// Gloo has no working abort, but a receive that times out closes all connections.
void GlooLink::disconnect() {
  constexpr int kUnusedTag = INT32_MAX - 7;
  // Gloo's write to a dead peer raises SIGPIPE.
  const NoSigpipe no_sigpipe;
  for (const int64_t peer : team_.others()) {
    std::byte unused{};
    try {
      post(false, peer, kUnusedTag, {&unused, 1})->wait(Millis(1));
    } catch (...) {  // NOLINT(bugprone-empty-catch): it timed out, or was closed already
    }
  }
}

}  // namespace ddpffi
