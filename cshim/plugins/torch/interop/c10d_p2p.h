// Sends and receives on Gloo, exactly as stock torch.distributed makes them.
#pragma once

#include <algorithm>
#include <list>

#include "base/process.h"
#include "p2p/interface.h"
#include "plugins/torch/gloo/context.h"
#include "tensor/layout.h"
#include "transport/network/gloo.h"

namespace ddpffi {

// Gloo's transfers cannot be polled and have no callbacks, so each gets a thread that waits for it.
class C10dP2p final : public P2p {
 public:
  C10dP2p(Gloo& gloo, TorchGlooContext& context) : gloo_(gloo), context_(context) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
            bool /*is_awaited*/) override {
    const bool sending = request->op == Op::kSend;
    Dense dense(*request->any_tensor(), sending ? Dense::kValues : Dense::kAnything);
    const std::lock_guard lock(mutex_);
    peer_table_.health().throw_if_failed();
    pending_.remove_if([](Pending& old) { return old.ended && (old.waiter.join(), true); });
    c10::intrusive_ptr<c10d::Work> transfer;
    try {
      const NoSigpipe no_sigpipe;
      transfer = context_.post_work(sending, request->root, static_cast<int32_t>(request->tag),
                                    dense.bytes());
    } catch (...) {
      throw gloo_.explain(current_error());
    }
    Pending& pending = pending_.emplace_back(std::move(request), std::move(work), std::move(dense),
                                             std::move(transfer));
    pending.waiter = start_library_thread("ddpffi-p2p", [this, &pending] { wait_for(pending); });
  }

  Unfinished unfinished(bool /*with_c10d*/) override {
    Unfinished found;
    const std::lock_guard lock(mutex_);
    for (const Pending& one : pending_) {
      if (one.ended) continue;
      (one.request->op == Op::kSend ? found.has_transfers : found.has_unmatched_receives) = true;
    }
    return found;
  }

  bool settled() override {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(pending_, [](const Pending& one) { return one.ended.load(); });
  }

  void stop() override {
    on_failure();
    std::unique_lock lock(mutex_);
    std::list<Pending> all = std::move(pending_);
    lock.unlock();
    for (Pending& pending : all) pending.waiter.join();
  }

  void on_failure() override {
    if (settled()) return;
    // Disconnect first, so that Gloo is no longer writing to a buffer when its wait ends.
    gloo_.disconnect();
    const std::lock_guard lock(mutex_);
    for (Pending& pending : pending_) pending.transfer->abort();
  }

 private:
  struct Pending {
    std::shared_ptr<const Request> request;
    std::shared_ptr<Work> work;
    Dense dense;
    c10::intrusive_ptr<c10d::Work> transfer;
    std::thread waiter{};
    std::atomic<bool> ended{false};
  };

  void wait_for(Pending& pending) {
    const Request& request = *pending.request;
    Deadline deadline(request.timeout);
    deadline.expired();  // Starts it.
    std::optional<Error> error;
    int64_t sender = -1;
    try {
      if (!pending.transfer->wait(request.timeout)) fail(DDP_ERROR_ABORTED, "it was cancelled");
      if (request.op == Op::kRecv) {
        sender = pending.transfer->sourceRank();
        pending.dense.write_back();
      }
    } catch (...) {
      const Ranks peer = request.root == DDP_ANY_SOURCE ? Ranks() : Ranks{request.root};
      error = peer_table_.fail(
          deadline.expired()
              ? timeout_error(request.name(), request.timeout, peer)
              : Error(DDP_ERROR_PEER_LOST, concat("Gloo failed: ", current_error().what())));
    }
    pending.work->finish(error, sender);
    pending.ended = true;
  }

  Gloo& gloo_;
  TorchGlooContext& context_;
  PeerTable& peer_table_ = gloo_.team().peer_table();
  std::recursive_mutex mutex_;
  std::list<Pending> pending_;
};

}  // namespace ddpffi
