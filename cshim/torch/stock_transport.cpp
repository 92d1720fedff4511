#include "torch/stock_transport.h"

#include "torch/dtype.h"
#include "torch/gloo_threads.h"
#include "torch/setup_store.h"

namespace ddpffi {
namespace {

std::vector<std::vector<at::Tensor>> wrap_list(BytesList list) {
  std::vector<std::vector<at::Tensor>> wrapped(list.empty() ? 0 : 1);
  for (const Bytes& bytes : list) wrapped[0].push_back(wrap_for_gloo(bytes));
  return wrapped;
}

// Our own waits keep the time, so that they can say who is late.
template <class Options>
Options untimed() {
  Options options;
  options.timeout = kForever;
  return options;
}

// DdpReduceOp has c10d's numbers. A mean is a sum that finish_average divides.
c10d::ReduceOp gloo_op(const Reduction& reduction) {
  return static_cast<c10d::ReduceOp::RedOpType>(reduction.op == DDP_AVG ? DDP_SUM : reduction.op);
}

void finish_average(Bytes sum, const Reduction& reduction) {
  const std::byte* source = sum.data();
  if (reduction.op != DDP_AVG) return;
  find_kernel(reduction.dtype, DDP_AVG)(sum.data(), {&source, 1}, sum.size(), reduction);
}

std::vector<at::Tensor> wrap_numbers(Bytes data, Dtype dtype) {
  return {wrap_for_gloo(data, scalar_type_of(is_complex(dtype) ? real_part(dtype) : dtype))};
}

// A list of parts as the one tensor that all-to-all takes; a copy unless they lie end to end.
class Joined {
 public:
  explicit Joined(BytesList parts) : parts_(parts) {
    bool adjacent = true;
    for (const Bytes& part : parts) {
      sizes.push_back(std::ssize(part));
      if (part.empty()) continue;
      adjacent = adjacent && (whole.empty() || part.data() == whole.data() + whole.size());
      whole = {whole.empty() ? part.data() : whole.data(), whole.size() + part.size()};
    }
    if (!adjacent) copy_ = Scratch(whole.size());
    if (copy_) whole = copy_.bytes();
  }

  void read_parts() const {
    for_each([](Bytes part, Bytes place) { copy_bytes(place, part.data()); });
  }
  void write_parts() const {
    for_each([](Bytes part, Bytes place) { copy_bytes(part, place.data()); });
  }

  Bytes whole;
  std::vector<int64_t> sizes;

 private:
  template <class Visit>
  void for_each(const Visit& visit) const {
    size_t offset = 0;
    for (const Bytes& part : parts_) {
      visit(part, whole.subspan(offset, part.size()));
      offset += part.size();
    }
  }

  BytesList parts_;
  Scratch copy_;
};

// The interfaces that a stock rank would use: each has a context of its own, so the count matters.
GlooLink::Devices stock_devices() {
  GlooLink::Devices devices;
  const char* variable = getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(variable != nullptr ? variable : "");
  for (std::string name; std::getline(names, name, ',');) {
    devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
  }
  if (devices.empty()) devices.push_back(c10d::ProcessGroupGloo::createDefaultDevice());
  return devices;
}

}  // namespace

StockTransport::StockTransport(const Team& team, Watch& watch, const Store& store)
    : Transport(team),
      link_(team, watch, c10::make_intrusive<StockSetupStore>(team, watch, store), stock_devices,
            2) {}

template <class Start>
void StockTransport::run(Call& call, const Start& start) {
  // Gloo's threads inherit this thread's state, and must not call into a Python mode.
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const c10::intrusive_ptr<c10d::Work> work = start(link_.backend());
  const auto future = work->getFuture();
  const auto done = std::make_shared<GlooLink::Flag>();
  future->addCallback([done](c10::ivalue::Future&) { done->set(); });
  const auto drain = [&] {
    wait_until_done_or_stranded(done->is_set());
    if (!done->is_set()) link_.leak();
  };
  link_.await(*done, call.watch, Watch::kNobody, [&] { return team().others(); }, drain);
  if (future->hasError()) {
    throw link_.explain(Error(DDP_ERROR_INTERNAL, future->tryRetrieveErrorMessage()));
  }
}

void StockTransport::barrier(Call& call) {
  run(call, [](auto& gloo) { return gloo.barrier(untimed<c10d::BarrierOptions>()); });
}

void StockTransport::broadcast(Call& call, Bytes data, int64_t root) {
  std::vector tensors{wrap_for_gloo(data)};
  auto options = untimed<c10d::BroadcastOptions>();
  options.rootRank = root;
  run(call, [&](auto& gloo) { return gloo.broadcast(tensors, options); });
}

void StockTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  Joined received(outputs);
  Joined sent(inputs);
  sent.read_parts();
  at::Tensor output = wrap_for_gloo(received.whole);
  at::Tensor input = wrap_for_gloo(sent.whole);
  run(call, [&](auto& gloo) {
    return gloo.alltoall_base(output, input, received.sizes, sent.sizes,
                              untimed<c10d::AllToAllOptions>());
  });
  received.write_parts();
}

void StockTransport::all_gather(Call& call, BytesList outputs, Bytes input) {
  if (input.empty()) return Transport::all_gather(call, outputs, input);
  auto results = wrap_list(outputs);
  std::vector tensors{wrap_for_gloo(input)};
  run(call, [&](auto& gloo) {
    return gloo.allgather(results, tensors, untimed<c10d::AllgatherOptions>());
  });
}

void StockTransport::gather(Call& call, BytesList outputs, Bytes input, int64_t root) {
  auto results = wrap_list(outputs);
  std::vector tensors{wrap_for_gloo(input)};
  auto options = untimed<c10d::GatherOptions>();
  options.rootRank = root;
  run(call, [&](auto& gloo) { return gloo.gather(results, tensors, options); });
}

void StockTransport::scatter(Call& call, Bytes output, BytesList inputs, int64_t root) {
  std::vector results{wrap_for_gloo(output)};
  auto tensors = wrap_list(inputs);
  auto options = untimed<c10d::ScatterOptions>();
  options.rootRank = root;
  run(call, [&](auto& gloo) { return gloo.scatter(results, tensors, options); });
}

// Stock all-reduces a copy of each tensor that it was given, and keeps its own part.
void StockTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                    const Reduction& reduction) {
  const int64_t rank = team().rank();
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

void StockTransport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  std::vector tensors = wrap_numbers(data, reduction.dtype);
  auto options = untimed<c10d::AllreduceOptions>();
  options.reduceOp = gloo_op(reduction);
  run(call, [&](auto& gloo) { return gloo.allreduce(tensors, options); });
  finish_average(data, reduction);
}

void StockTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  // Gloo leaves rubbish in the other ranks' tensors.
  const bool is_root = team().rank() == root;
  const Scratch copy(is_root ? 0 : data.size());
  copy_bytes(copy.bytes(), data.data());
  std::vector tensors = wrap_numbers(is_root ? data : copy.bytes(), reduction.dtype);
  auto options = untimed<c10d::ReduceOptions>();
  options.reduceOp = gloo_op(reduction);
  options.rootRank = root;
  run(call, [&](auto& gloo) { return gloo.reduce(tensors, options); });
  if (is_root) finish_average(data, reduction);
}

}  // namespace ddpffi
