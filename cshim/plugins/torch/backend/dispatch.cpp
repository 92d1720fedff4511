#include "torch/dispatch.h"

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/aten.h"
#include "torch/group_backend.h"

namespace ddpffi {
namespace {

// The far end of the dispatcher, for one call. It supplies what the operators have no argument for,
// and remembers what would not survive the way back through Python.
class Relay final : public GroupBackend {
 public:
  Relay(std::shared_ptr<Group> group, const Request& request, bool blocking)
      : GroupBackend(*group),
        group_(std::move(group)),
        timeout_(request.timeout),
        stream_(request.stream),
        blocking_(blocking) {}

  // Whether the peers have heard of the call, as one made or as one refused.
  bool was_reached() const { return reached_; }
  const std::optional<Error>& error() const { return error_; }
  int64_t sender() const { return sender_; }

 private:
  c10::intrusive_ptr<TorchWork> perform(Job& job) override {
    reached_ = true;
    std::shared_ptr<Work> work;
    for (Request& request : job.requests) {
      if (request.timeout == Millis(0)) request.timeout = timeout_;
      request.stream = stream_;
      if (!blocking_ && !job.blocking) {
        if (work) work->wait();
        work = group_->start(std::move(request));
      } else if (const int64_t sender = group_->run(request); sender >= 0) {
        sender_ = sender;
        work = make_inline_work();
        work->finish(std::nullopt, sender);
      }
    }
    return c10::make_intrusive<TorchWork>(rank_, job.op, work, std::move(job.results));
  }
  void refuse(const std::string& reason) override {
    reached_ = true;
    group_->refuse(reason);
  }
  [[noreturn]] void raise(const Error& error) override {
    error_ = error;
    throw error;
  }

  const std::shared_ptr<Group> group_;
  const Millis timeout_;
  void* const stream_;
  const bool blocking_;

  bool reached_ = false;
  std::optional<Error> error_;
  int64_t sender_ = -1;
};

struct Operands {
  TorchTensors outputs;
  TorchTensors inputs;
};

// None if an operator would lose part of the call's meaning, or of what is wrong with it.
std::optional<Operands> operands_of(const Request& request, int64_t rank) {
  const Tensor* first = request.any_tensor();
  if (request.op == Op::kBroadcastCoalesced || (first == nullptr && request.op != Op::kBarrier) ||
      request.reduce_op < DDP_SUM || request.reduce_op > DDP_PREMUL_SUM ||
      !std::in_range<int>(request.root) || !std::in_range<int>(request.tag)) {
    return std::nullopt;
  }
  Operands operands;
  const auto add = [&](TorchTensors& list, const Tensor& tensor) {
    if (tensor.sparse && request.op != Op::kAllReduce) return false;
    try {
      list.push_back(as_aten(tensor));
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  for (size_t index = 0; const Tensor& tensor : request.outputs) {
    if (request.writes(index++, rank) && tensor.read_only) return std::nullopt;
    if (!add(operands.outputs, tensor)) return std::nullopt;
  }
  for (const Tensor& tensor : request.inputs) {
    if (!add(operands.inputs, tensor)) return std::nullopt;
  }
  return operands;
}

template <class Options>
Options options_of(const Request& request, bool blocking) {
  Options options;
  options.asyncOp = !blocking;
  if (request.timeout != Millis(0)) options.timeout = request.timeout;
  if constexpr (requires { options.rootRank; }) options.rootRank = request.root;
  if constexpr (requires { options.rootTensor; }) options.rootTensor = request.root_tensor;
  if constexpr (requires { options.reduceOp; }) {
    options.reduceOp.op_ = static_cast<c10d::ReduceOp::RedOpType>(request.reduce_op);
    if (request.reduce_op == DDP_PREMUL_SUM) {
      options.reduceOp.supplement_ =
          c10::make_intrusive<c10d::NCCLPreMulSumSupplement>(request.premul_factor);
    }
  }
  return options;
}

// Becomes whichever of c10d's option structs a function takes.
struct AnyOptions {
  template <class Options>
  operator Options() const {
    return options_of<Options>(request, blocking);
  }

  const Request& request;
  bool blocking;
};

// The names that torch 2.13 deprecates are the only ones that every release has.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
WorkPointer call_operator(c10d::ProcessGroup& group, Request& request, Operands& operands,
                          bool blocking) {
  auto& [outputs, inputs] = operands;
  const AnyOptions options{request, blocking};
  const auto peer = static_cast<int>(request.root);
  const auto tag = static_cast<int>(request.tag);
  const bool lists_outputs = request.op == Op::kAllGather || request.op == Op::kGather;
  TorchTensorLists lists;
  if (const auto& list = lists_outputs ? outputs : inputs; !list.empty()) lists.push_back(list);
  switch (request.op) {
    case Op::kBarrier:
      return group.barrier(options);
    case Op::kAllReduce:
      return group.allreduce(outputs, options);
    case Op::kAllReduceCoalesced:
      return group.allreduce_coalesced(outputs, options);
    case Op::kBroadcast:
      return group.broadcast(outputs, options);
    case Op::kReduce:
      return group.reduce(outputs, options);
    case Op::kAllGather:
      return group.allgather(lists, inputs, options);
    case Op::kAllGatherIntoTensor:
      return group._allgather_base(outputs[0], inputs[0], options);
    case Op::kGather:
      return group.gather(lists, inputs, options);
    case Op::kScatter:
      return group.scatter(outputs, lists, options);
    case Op::kReduceScatter:
      return group.reduce_scatter(outputs, lists, options);
    case Op::kReduceScatterTensor:
      return group._reduce_scatter_base(outputs[0], inputs[0], options);
    case Op::kAllToAll:
      return group.alltoall(outputs, inputs, options);
    case Op::kAllToAllSingle:
      return group.alltoall_base(outputs[0], inputs[0], request.output_splits, request.input_splits,
                                 options);
    case Op::kSend:
      return group.send(inputs, peer, tag);
    case Op::kRecv:
      return peer == DDP_ANY_SOURCE ? group.recvAnysource(outputs, tag)
                                    : group.recv(outputs, peer, tag);
    case Op::kBroadcastCoalesced:
      break;
  }
  fail(DDP_ERROR_INTERNAL, request.name(), " has no operator");
}
#pragma GCC diagnostic pop

struct Outcome {
  // Null once the call has ended.
  std::shared_ptr<Work> work;
  int64_t sender = -1;
};

Outcome dispatch(const std::shared_ptr<Group>& group, Request& request, bool blocking) {
  std::optional<Operands> operands = operands_of(request, group->rank());
  if (!operands) {
    RECORD_FUNCTION(concat("ddpffi::", request.name()), c10::ArrayRef<const c10::IValue>());
    return blocking ? Outcome{nullptr, group->run(request)}
                    : Outcome{group->start(std::move(request))};
  }

  const auto relay = c10::make_intrusive<Relay>(group, request, blocking);
  const auto carrier = c10::make_intrusive<c10d::ProcessGroup>(relay->getRank(), relay->getSize());
  constexpr auto kCustom = c10d::ProcessGroup::BackendType::CUSTOM;
  for (const auto device : {c10::kCPU, c10::kCUDA}) carrier->setBackend(device, kCustom, relay);
  carrier->setDefaultBackend(kCustom);
  try {
    // Otherwise autograd would mark the outputs, and only while someone watches.
    const at::NoGradGuard no_grad;
    const WorkPointer work = call_operator(*carrier, request, *operands, blocking);
    if (const auto* known = dynamic_cast<TorchWork*>(work.get()); known && !blocking) {
      return {known->ours(), relay->sender()};
    }
    if (work) work->wait();
  } catch (...) {
    if (relay->error()) throw Error(*relay->error());
    const std::string cause = current_error().what();
    const Error error(DDP_ERROR_CALLBACK,
                      concat(request.name(), ": a dispatch mode or tensor subclass failed",
                             cause.empty() ? "" : ": ", cause));
    if (!relay->was_reached() && !is_point_to_point(request.op)) group->refuse(error.what());
    throw error;
  }
  const bool is_swallowed_receive = request.op == Op::kRecv && relay->sender() < 0;
  return {nullptr, is_swallowed_receive ? request.root : relay->sender()};
}

}  // namespace

bool is_watched(const Request& request) {
  const auto intercepts = [](const Tensor& tensor) { return tensor.intercepts_calls; };
  const c10::DispatchKeySet modes = c10::impl::tls_local_dispatch_key_set().included_;
  return modes.has(c10::DispatchKey::Python) || modes.has(c10::DispatchKey::PreDispatch) ||
         std::ranges::any_of(request.outputs, intercepts) ||
         std::ranges::any_of(request.inputs, intercepts) ||
         at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

int64_t run_watched(const std::shared_ptr<Group>& group, Request& request) {
  return dispatch(group, request, true).sender;
}

std::shared_ptr<Work> start_watched(const std::shared_ptr<Group>& group, Request& request) {
  Outcome outcome = dispatch(group, request, false);
  if (!outcome.work) {
    outcome.work = make_inline_work();
    outcome.work->finish(std::nullopt, outcome.sender);
  }
  return outcome.work;
}

}  // namespace ddpffi
