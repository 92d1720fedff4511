#include "collective/operation.h"

#include <array>

#include "collective/runner.h"
#include "collective/validator.h"

namespace ddpffi {
namespace {

using Check = const Validator&;

constexpr Operation entry_for(Op op) {
  switch (op) {
    case Op::kBarrier:
      return {.name = "barrier", .run = [](Runner& on) { on.transport.barrier(on.call); }};
    case Op::kAllReduce:
      return {.name = "all_reduce",
              .reduces = true,
              .check = [](Check it) { it.check_replicas(); },
              .run = [](Runner& on) { on.all_reduce(); }};
    case Op::kAllReduceCoalesced:
      return {.name = "all_reduce_coalesced",
              .reduces = true,
              .is_coalesced = true,
              .run = [](Runner& on) { on.run_coalesced(); }};
    case Op::kBroadcast:
      return {.name = "broadcast",
              .has_root = true,
              .written = Operation::kAllButRoot,
              .check = [](Check it) { it.check_replicas(); },
              .run = [](Runner& on) { on.broadcast(); }};
    case Op::kBroadcastCoalesced:
      return {.name = "broadcast_coalesced",
              .has_root = true,
              .is_coalesced = true,
              .written = Operation::kAllButRoot,
              .check = [](Check it) { it.check_buffer_size(); },
              .run = [](Runner& on) { on.run_coalesced(); }};
    case Op::kReduce:
      return {.name = "reduce",
              .reduces = true,
              .has_root = true,
              .written = Operation::kRoot,
              .run = [](Runner& on) { on.reduce(); }};
    case Op::kAllGather:
      return {.name = "all_gather",
              .check = [](Check it) { it.check_parts(it.outputs, "outputs", it.inputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on);
                    on.transport.all_gather(on.call, data.outputs, data.inputs[0]);
                    data.write_back();
                  }};
    case Op::kAllGatherIntoTensor:
      return {.name = "all_gather_into_tensor",
              .compared = Operation::kInputs,
              .check = [](Check it) { it.check_multiple(it.outputs[0], it.inputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on, Runner::kPartOfWhole);
                    on.transport.all_gather(on.call, on.parts(data.outputs[0]), data.inputs[0]);
                    data.write_back();
                  }};
    case Op::kGather:
      return {.name = "gather",
              .has_root = true,
              .compared = Operation::kParts,
              .check = [](Check it) { it.check_parts(it.outputs, "outputs", it.inputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on);
                    on.transport.gather(on.call, data.outputs, data.inputs[0], on.request.root);
                    data.write_back();
                  }};
    case Op::kScatter:
      return {.name = "scatter",
              .has_root = true,
              .compared = Operation::kParts,
              .check = [](Check it) { it.check_parts(it.inputs, "inputs", it.outputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on);
                    on.transport.scatter(on.call, data.outputs[0], data.inputs, on.request.root);
                    data.write_back();
                  }};
    case Op::kReduceScatter:
      return {.name = "reduce_scatter",
              .reduces = true,
              .compared = Operation::kInputs,
              .check = [](Check it) { it.check_parts(it.inputs, "inputs", it.outputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on);
                    on.transport.reduce_scatter(on.call, data.outputs[0], data.inputs,
                                                on.reduction());
                    data.write_back();
                  }};
    case Op::kReduceScatterTensor:
      return {.name = "reduce_scatter_tensor",
              .reduces = true,
              .compared = Operation::kInputs,
              .check = [](Check it) { it.check_multiple(it.inputs[0], it.outputs[0]); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on, Runner::kPartOfWhole);
                    on.call.single_tensor = true;
                    on.transport.reduce_scatter(on.call, data.outputs[0], on.parts(data.inputs[0]),
                                                on.reduction());
                    data.write_back();
                  }};
    case Op::kAllToAll:
      return {.name = "all_to_all",
              .compared = Operation::kParts,
              .check = [](Check it) { it.check_both_lists(); },
              .run =
                  [](Runner& on) {
                    const Runner::OutOfPlace data(on);
                    on.transport.all_to_all(on.call, data.outputs, data.inputs);
                    data.write_back();
                  }};
    case Op::kAllToAllSingle:
      return {.name = "all_to_all_single",
              .compared = Operation::kParts,
              .check = [](Check it) { it.check_splits(); },
              .run = [](Runner& on) { on.all_to_all_single(); }};
    case Op::kSend:
      return {.name = "send", .check = [](Check it) { it.check_message(); }};
    case Op::kRecv:
      return {.name = "recv", .check = [](Check it) { it.check_message(); }};
  }
  return {};
}

constexpr auto kOperations = [] {
  std::array<Operation, static_cast<size_t>(Op::kRecv) + 1> table{};
  for (size_t op = 0; op < table.size(); ++op) table[op] = entry_for(static_cast<Op>(op));
  return table;
}();

}  // namespace

const Operation& operation(Op op) { return kOperations[static_cast<size_t>(op)]; }

}  // namespace ddpffi
