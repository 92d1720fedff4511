// Sends a call through torch's dispatcher as a c10d:: operator, so that dispatch modes, tensor
// subclasses and the profiler see it. A call that no operator expresses goes straight to the group.
#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "plugins/torch/backend/group_backend.h"
#include "plugins/torch/tensor/aten.h"

namespace ddpffi {
namespace {

// The backend that receives one call from the dispatcher. It supplies what the operators have no
// argument for, and keeps the error and the sender, which would be lost in a return through Python.
class Relay final : public GroupBackend {
 public:
  Relay(std::shared_ptr<Group> group, const Request& request, bool blocking)
      : GroupBackend(*group),
        group_(std::move(group)),
        timeout_(request.timeout),
        stream_(request.stream),
        blocking_(blocking) {}

  // Whether the peers have heard of the call, as one made or as one refused.
  bool was_reached = false;
  std::optional<Error> raised;
  int64_t last_sender = -1;

 private:
  c10::intrusive_ptr<TorchWork> perform(Job& job) override {
    was_reached = true;
    std::shared_ptr<Work> work;
    for (Request& request : job.requests) {
      if (request.timeout == Millis(0)) request.timeout = timeout_;
      request.stream = stream_;
      if (!blocking_ && !job.blocking) {
        if (work) work->wait();
        work = group_->start(std::move(request));
      } else if (const int64_t sender = group_->run(request); sender >= 0) {
        last_sender = sender;
        work = make_inline_work();
        work->finish(std::nullopt, sender);
      }
    }
    return c10::make_intrusive<TorchWork>(rank_, job.op, work, std::move(job.results));
  }
  void refuse(const std::string& reason) override {
    was_reached = true;
    group_->refuse(reason);
  }
  [[noreturn]] void raise(const Error& error) override {
    raised = error;
    throw error;
  }

  const std::shared_ptr<Group> group_;
  const Millis timeout_;
  void* const stream_;
  const bool blocking_;
};

struct Operands {
  TorchTensors outputs;
  TorchTensors inputs;
};

// Returns nothing if an operator would lose part of the call, or hide an invalid argument.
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

// Becomes whichever of c10d's option structs a function takes.
struct AnyOptions {
  template <class Options>
  operator Options() const {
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
  const auto relay_group =
      c10::make_intrusive<c10d::ProcessGroup>(relay->getRank(), relay->getSize());
  constexpr auto kCustom = c10d::ProcessGroup::BackendType::CUSTOM;
  for (const auto device : {c10::kCPU, c10::kCUDA}) relay_group->setBackend(device, kCustom, relay);
  relay_group->setDefaultBackend(kCustom);
  try {
    // Otherwise autograd would mark the outputs, but only in calls that are dispatched.
    const at::NoGradGuard no_grad;
    const WorkPointer work = call_operator(*relay_group, request, *operands, blocking);
    if (const auto* known = dynamic_cast<TorchWork*>(work.get()); known && !blocking) {
      return {known->ours(), relay->last_sender};
    }
    if (work) work->wait();
  } catch (...) {
    if (relay->raised) throw Error(*relay->raised);
    const std::string cause = current_error().what();
    const Error error(DDP_ERROR_CALLBACK,
                      concat(request.name(), ": a dispatch mode or tensor subclass failed",
                             cause.empty() ? "" : ": ", cause));
    if (!relay->was_reached && !is_point_to_point(request.op)) group->refuse(error.what());
    throw error;
  }
  const bool is_swallowed_receive = request.op == Op::kRecv && relay->last_sender < 0;
  return {nullptr, is_swallowed_receive ? request.root : relay->last_sender};
}

}  // namespace

bool needs_dispatch(const Request& request) {
  const auto intercepts = [](const Tensor& tensor) { return tensor.intercepts_calls; };
  const c10::DispatchKeySet modes = c10::impl::tls_local_dispatch_key_set().included_;
  return modes.has(c10::DispatchKey::Python) || modes.has(c10::DispatchKey::PreDispatch) ||
         std::ranges::any_of(request.outputs, intercepts) ||
         std::ranges::any_of(request.inputs, intercepts) ||
         at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

int64_t run_dispatched(const std::shared_ptr<Group>& group, Request& request) {
  return dispatch(group, request, true).sender;
}

std::shared_ptr<Work> start_dispatched(const std::shared_ptr<Group>& group, Request& request) {
  Outcome outcome = dispatch(group, request, false);
  if (!outcome.work) {
    outcome.work = make_inline_work();
    outcome.work->finish(std::nullopt, outcome.sender);
  }
  return outcome.work;
}

}  // namespace ddpffi
