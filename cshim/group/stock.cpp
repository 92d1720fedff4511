#include "group/stock.h"

#include <algorithm>
#include <list>

#include "base/process.h"
#include "collective/operations.h"
#include "tensor/layout.h"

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
  StockMailbox(Mesh& mesh, Gloo& gloo) : mesh_(mesh), gloo_(gloo) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work) override {
    const bool sending = request->op == Op::kSend;
    Dense dense(*request->any_tensor(), sending ? Dense::kValues : Dense::kAnything);
    const std::lock_guard lock(mutex_);
    mesh_.health().throw_if_failed();
    pending_.remove_if([](Pending& old) { return old.ended && (old.waiter.join(), true); });
    auto transfer = gloo_.post(sending, request->root, request->tag, dense.bytes());
    Pending& pending = pending_.emplace_back(std::move(request), std::move(work), std::move(dense),
                                             std::move(transfer));
    pending.waiter = start_library_thread("ddpffi-p2p", [this, &pending] { wait_for(pending); });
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
    for (Pending& pending : pending_) pending.transfer->cancel();
  }

 private:
  struct Pending {
    std::shared_ptr<const Request> request;
    std::shared_ptr<Work> work;
    Dense dense;
    std::unique_ptr<Gloo::Transfer> transfer;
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
      sender = pending.transfer->wait(request.timeout);
      if (request.op == Op::kRecv) pending.dense.write_back();
    } catch (...) {
      const Ranks peer = request.root == DDP_ANY_SOURCE ? Ranks() : Ranks{request.root};
      error =
          mesh_.fail(deadline.expired() ? timeout_error(request.name(), request.timeout, peer)
                                        : Error(DDP_ERROR_PEER_LOST,
                                                concat("Gloo failed: ", current_error().what())));
    }
    pending.work->finish(error, sender);
    pending.ended = true;
  }

  Mesh& mesh_;
  Gloo& gloo_;
  std::recursive_mutex mutex_;
  std::list<Pending> pending_;
};

}  // namespace

void StockTransport::require_supported(const Request& request) {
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

// Stock all-reduces a copy of each tensor that it was given, and keeps its own part.
void StockTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                    const Reduction& reduction) {
  const int64_t rank = call.watch.mesh().rank();
  if (call.single_tensor) {
    const Scratch copy(output.size() * inputs.size());
    copy_bytes(copy.bytes(), inputs[0].data());
    all_reduce(call, copy.bytes(), reduction);
    copy_bytes(output, copy.bytes().data() + rank * output.size());
    return;
  }
  for (int64_t part = 0; part < std::ssize(inputs); ++part) {
    const Scratch copy(inputs[part].size());
    copy_bytes(copy.bytes(), inputs[part].data());
    all_reduce(call, copy.bytes(), reduction);
    if (part == rank) copy_bytes(output, copy.bytes().data());
  }
}

std::unique_ptr<Mailbox> make_stock_mailbox(Mesh& mesh, Gloo& gloo) {
  return std::make_unique<StockMailbox>(mesh, gloo);
}

}  // namespace ddpffi
