#include "torch/gloo_link.h"

#include <ATen/ops/from_blob.h>

#include <future>

#include "base/process.h"
#include "base/scope_exit.h"

namespace ddpffi {

at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type) {
  // Gloo takes a null pointer for a missing buffer.
  static std::max_align_t nothing;
  return at::from_blob(bytes.empty() ? static_cast<void*>(&nothing) : bytes.data(),
                       {static_cast<int64_t>(bytes.size() / c10::elementSize(type))},
                       at::TensorOptions(type));
}

void GlooLink::Flag::set() {
  const std::lock_guard lock(mutex_);
  is_set_ = true;
  changed_.notify_all();
}

void GlooLink::Flag::wake() {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void GlooLink::Flag::sleep(Millis longest) {
  std::unique_lock lock(mutex_);
  if (!is_set_) changed_.wait_for(lock, longest);
}

// Gloo's constructor cannot be interrupted, so it gets a thread that can be left behind. Gloo's own
// threads then inherit that thread's blocked signals.
GlooLink::GlooLink(Team team, Watch& watch, c10::intrusive_ptr<c10d::Store> store,
                   std::function<Devices()> make_devices, int threads)
    : team_(std::move(team)) {
  // Gloo aborts the process if it runs out. It needs a socket for each peer, a listener, an epoll,
  // and a few while it sets those up.
  require_spare_descriptors(team_.size() + 5, "connecting Gloo");
  // Our own wait must run out first, because only ours can say who is late.
  const Millis timeout = watch.timeout() + std::chrono::seconds(5);
  const auto task = std::make_shared<std::packaged_task<c10::intrusive_ptr<c10d::Backend>()>>(
      [store = std::move(store), make_devices = std::move(make_devices), timeout, threads,
       rank = static_cast<int>(team_.rank()), size = static_cast<int>(team_.size())] {
        auto options = c10d::ProcessGroupGloo::Options::create(timeout);
        options->devices = make_devices();
        options->threads = threads;
        return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
      });
  auto result = task->get_future();
  std::thread thread = start_library_thread("ddpffi-gloo", [task] { (*task)(); });
  try {
    while (result.wait_for(watch.next_sleep()) != std::future_status::ready) {
      watch.check(team_, Watch::kWholeTeam, [&] { return team_.others(); });
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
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

void GlooLink::await(Flag& done, Watch& watch, Watch::Need need, const Watch::Missing& missing,
                     const std::function<void()>& drain) {
  try {
    std::unique_lock lock(mutex_);
    awaited_.insert(&done);
    lock.unlock();
    const ScopeExit forget([&] {
      const std::lock_guard again(mutex_);
      awaited_.erase(&done);
    });
    for (done.sleep(watch.next_sleep()); !done.is_set(); done.sleep(watch.next_sleep())) {
      watch.check(team_, need, [&] { return done.is_set() ? Ranks() : missing(); });
    }
  } catch (...) {
    // The peers hear the cause first, or they would blame us for the closed connections.
    const Error error = team_.roster().fail(current_error());
    sever();
    drain();
    throw Error(error);
  }
}

void GlooLink::wake() {
  for (const std::lock_guard lock(mutex_); Flag* flag : awaited_) flag->wake();
}

Error GlooLink::explain(const Error& gloo_error) {
  const Error unexplained(DDP_ERROR_PEER_LOST, {"Gloo failed: ", gloo_error.text()});
  Error error = team_.roster().fail(gloo_error.code() == DDP_ERROR_SYSTEM
                                        ? gloo_error
                                        : team_.health().await_cause().value_or(unexplained));
  sever();
  return error;
}

// Gloo has no working abort, but a receive that times out closes all connections.
void GlooLink::sever() {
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
