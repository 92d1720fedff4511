#include "group/stock.h"

#include <algorithm>
#include <list>

#include "base/process.h"
#include "tensor/layout.h"
#include "torch/stock_transport.h"

namespace ddpffi {
namespace {

bool stock_reduces(Dtype dtype, int32_t op) {
  switch (dtype) {
    case DDP_INT8:
    case DDP_UINT8:
    case DDP_INT32:
    case DDP_INT64:
      return op != DDP_AVG && op != DDP_PREMUL_SUM;
    case DDP_FLOAT16:
    case DDP_BFLOAT16:
    case DDP_FLOAT32:
    case DDP_FLOAT64:
      return op != DDP_PREMUL_SUM;
    case DDP_COMPLEX64:
    case DDP_COMPLEX128:
      return op == DDP_SUM || op == DDP_AVG;
    default:
      return false;
  }
}

// Gloo's transfers can only be waited for, so each gets a thread.
class StockMailbox final : public Mailbox {
 public:
  explicit StockMailbox(GlooLink& gloo) : gloo_(gloo) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
            bool /*is_awaited*/) override {
    const bool sending = request->op == Op::kSend;
    Dense dense(*request->any_tensor(), sending ? Dense::kValues : Dense::kAnything);
    const std::lock_guard lock(mutex_);
    roster_.health().throw_if_failed();
    pending_.remove_if([](Pending& old) { return old.ended && (old.waiter.join(), true); });
    c10::intrusive_ptr<c10d::Work> transfer;
    try {
      const NoSigpipe no_sigpipe;
      transfer = gloo_.post(sending, request->root, request->tag, dense.bytes());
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

  bool idle() override {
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
    if (idle()) return;
    // First, so that Gloo is no longer writing to a buffer when its wait ends.
    gloo_.sever();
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
    deadline.expired();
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
      error =
          roster_.fail(deadline.expired() ? timeout_error(request.name(), request.timeout, peer)
                                          : Error(DDP_ERROR_PEER_LOST,
                                                  concat("Gloo failed: ", current_error().what())));
    }
    pending.work->finish(error, sender);
    pending.ended = true;
  }

  GlooLink& gloo_;
  Roster& roster_ = gloo_.team().roster();
  std::recursive_mutex mutex_;
  std::list<Pending> pending_;
};

}  // namespace

void require_stock_support(const Request& request) {
  const auto refuse = [&](const char* what) {
    fail(DDP_ERROR_UNSUPPORTED, describe(request), ": ", what,
         " not possible beside stock torch.distributed ranks");
  };
  const Tensor* first = request.any_tensor();
  if (first == nullptr) return;
  if (first->sparse) refuse("sparse tensors are");
  if (request.reduces() && !stock_reduces(first->dtype, request.reduce_op)) {
    refuse("this reduction of this dtype is");
  }
  if (request.op == Op::kAllReduce && request.outputs.size() > 1) refuse("replicas are");
  if (request.op == Op::kBroadcastCoalesced) refuse("this call is");
  const bool needs_one_shape =
      request.op == Op::kAllGather || request.op == Op::kGather || request.op == Op::kScatter;
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) {
      if (tensor.dtype != first->dtype) refuse("mixed dtypes are");
      if (needs_one_shape && tensor.count != first->count) refuse("uneven parts are");
    }
  }
}

std::unique_ptr<Transport> join_stock_ranks(const Team& team, Watch& watch, const Store& store) {
  return std::make_unique<StockTransport>(team, watch, store);
}

std::unique_ptr<Mailbox> make_stock_mailbox(Transport& transport) {
  return std::make_unique<StockMailbox>(static_cast<StockTransport&>(transport).link());
}

}  // namespace ddpffi
