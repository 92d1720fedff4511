#include "abi/boundary.h"
#include "group/group.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

// A request, and the means to fill it from the ABI's arguments.
struct Arguments : Request {
  using Request::Request;

  void read(const DdpTensor* tensors, int64_t count = 1) {
    for (const DdpTensor& tensor : list(tensors, count, "the input")) {
      inputs.push_back(borrow_tensor(tensor, Access::kRead));
    }
  }
  void write(const DdpTensor* tensors, int64_t count = 1) {
    for (const DdpTensor& tensor : list(tensors, count, "the output")) {
      outputs.push_back(borrow_tensor(tensor, Access::kWrite));
    }
  }
  void take_options(const DdpCallOptions* given) {
    const DdpCallOptions options = read_options(given);
    timeout = timeout_or(options.timeout_ms, Millis(0));
    premul_factor = options.premul_factor;
    if (op == Op::kBroadcast) root_tensor = options.root_tensor;
    stream = options.stream;
  }
};

template <class Fill>
DdpError* submit(Op op, DdpGroup* handle, const DdpCallOptions* options, DdpWork** work,
                 const Fill& fill, int64_t* sender = nullptr) {
  return guard([&] {
    const auto group = lookup(handle);
    Arguments request(op);
    const auto read_arguments = [&] {
      fill(request);
      if (options != nullptr) request.take_options(options);
      require(options != nullptr || request.reduce_op != DDP_PREMUL_SUM,
              "PREMUL_SUM needs options, for its factor");
      for (size_t index = 0; index < request.outputs.size(); ++index) {
        const Tensor& output = request.outputs[index];
        if (output.impl != nullptr && request.writes(index, group->rank()))
          torch_plugin().note_overwritten(output);
      }
    };
    group->or_refuse(read_arguments, &request);
    const TorchPlugin* torch = loaded_torch_plugin;
    const bool is_dispatched = torch != nullptr && torch->needs_dispatch(request);
    if (work != nullptr) {
      auto started = is_dispatched ? torch->start_dispatched(group, request)
                                   : group->start(std::move(request));
      started->report_to(group->unreported());
      *work = new_handle<DdpWork>(std::move(started));
      return;
    }
    const int64_t source =
        is_dispatched ? torch->run_dispatched(group, request) : group->run(request);
    if (sender != nullptr) *sender = source;
  });
}

DdpError* refuse_message(Op op, DdpGroup* group, int64_t peer, int64_t tag, const char* reason) {
  return guard([&] {
    Request request(op);
    request.root = peer;
    request.tag = tag;
    require(lookup(group)->refuse(request, text(reason, "reason")), "no ", op_name(op),
            " can have the other rank ", peer, " and the tag ", tag);
  });
}

}  // namespace

DdpError* PG_allreduce(DdpGroup* group, const DdpTensor* tensors, int64_t count, int32_t op,
                       const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kAllReduce, group, options, work, [&](Arguments& call) {
    call.write(tensors, count);
    call.reduce_op = op;
  });
}

DdpError* PG_allreduce_coalesced(DdpGroup* group, const DdpTensor* tensors, int64_t count,
                                 int32_t op, const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kAllReduceCoalesced, group, options, work, [&](Arguments& call) {
    call.write(tensors, count);
    call.reduce_op = op;
  });
}

DdpError* PG_broadcast(DdpGroup* group, const DdpTensor* tensors, int64_t count, int64_t root,
                       const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kBroadcast, group, options, work, [&](Arguments& call) {
    call.write(tensors, count);
    call.root = root;
  });
}

DdpError* PG_broadcast_coalesced(DdpGroup* group, const DdpTensor* tensors, int64_t count,
                                 int64_t buffer_size, int64_t root, const DdpCallOptions* options,
                                 DdpWork** work) {
  return submit(Op::kBroadcastCoalesced, group, options, work, [&](Arguments& call) {
    call.write(tensors, count);
    call.buffer_size = buffer_size;
    call.root = root;
  });
}

DdpError* PG_reduce(DdpGroup* group, const DdpTensor* tensor, int64_t root, int32_t op,
                    const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kReduce, group, options, work, [&](Arguments& call) {
    call.write(tensor);
    call.root = root;
    call.reduce_op = op;
  });
}

DdpError* PG_allgather(DdpGroup* group, const DdpTensor* outputs, int64_t count,
                       const DdpTensor* input, const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kAllGather, group, options, work, [&](Arguments& call) {
    call.write(outputs, count);
    call.read(input);
  });
}

DdpError* PG_allgather_into_tensor(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                                   const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kAllGatherIntoTensor, group, options, work, [&](Arguments& call) {
    call.write(output);
    call.read(input);
  });
}

DdpError* PG_gather(DdpGroup* group, const DdpTensor* outputs, int64_t count,
                    const DdpTensor* input, int64_t root, const DdpCallOptions* options,
                    DdpWork** work) {
  return submit(Op::kGather, group, options, work, [&](Arguments& call) {
    call.write(outputs, count);
    call.read(input);
    call.root = root;
  });
}

DdpError* PG_scatter(DdpGroup* group, const DdpTensor* output, const DdpTensor* inputs,
                     int64_t count, int64_t root, const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kScatter, group, options, work, [&](Arguments& call) {
    call.write(output);
    call.read(inputs, count);
    call.root = root;
  });
}

DdpError* PG_reduce_scatter(DdpGroup* group, const DdpTensor* output, const DdpTensor* inputs,
                            int64_t count, int32_t op, const DdpCallOptions* options,
                            DdpWork** work) {
  return submit(Op::kReduceScatter, group, options, work, [&](Arguments& call) {
    call.write(output);
    call.read(inputs, count);
    call.reduce_op = op;
  });
}

DdpError* PG_reduce_scatter_tensor(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                                   int32_t op, const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kReduceScatterTensor, group, options, work, [&](Arguments& call) {
    call.write(output);
    call.read(input);
    call.reduce_op = op;
  });
}

DdpError* PG_alltoall(DdpGroup* group, const DdpTensor* outputs, int64_t output_count,
                      const DdpTensor* inputs, int64_t input_count, const DdpCallOptions* options,
                      DdpWork** work) {
  return submit(Op::kAllToAll, group, options, work, [&](Arguments& call) {
    call.write(outputs, output_count);
    call.read(inputs, input_count);
  });
}

DdpError* PG_alltoall_single(DdpGroup* group, const DdpTensor* output, const DdpTensor* input,
                             const int64_t* output_splits, int64_t output_split_count,
                             const int64_t* input_splits, int64_t input_split_count,
                             const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kAllToAllSingle, group, options, work, [&](Arguments& call) {
    call.write(output);
    call.read(input);
    const auto received = list(output_splits, output_split_count, "output_splits");
    const auto sent = list(input_splits, input_split_count, "input_splits");
    call.output_splits.assign(received.begin(), received.end());
    call.input_splits.assign(sent.begin(), sent.end());
  });
}

DdpError* PG_barrier(DdpGroup* group, const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kBarrier, group, options, work,
                [](Arguments& call) { call.awaits_gpus = true; });
}

DdpError* PG_send(DdpGroup* group, const DdpTensor* tensor, int64_t destination, int64_t tag,
                  const DdpCallOptions* options, DdpWork** work) {
  return submit(Op::kSend, group, options, work, [&](Arguments& call) {
    call.root = destination;
    call.tag = tag;
    call.read(tensor);
  });
}

DdpError* PG_recv(DdpGroup* group, const DdpTensor* tensor, int64_t source, int64_t tag,
                  const DdpCallOptions* options, int64_t* sender, DdpWork** work) {
  const auto fill = [&](Arguments& call) {
    call.root = source;
    call.tag = tag;
    call.write(tensor);
  };
  return submit(Op::kRecv, group, options, work, fill, sender);
}

DdpError* PG_refuse_send(DdpGroup* group, int64_t destination, int64_t tag, const char* reason) {
  return refuse_message(Op::kSend, group, destination, tag, reason);
}

DdpError* PG_refuse_recv(DdpGroup* group, int64_t source, int64_t tag, const char* reason) {
  return refuse_message(Op::kRecv, group, source, tag, reason);
}
