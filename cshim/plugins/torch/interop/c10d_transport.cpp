// Makes collectives on Gloo exactly as stock torch.distributed does, so calls are not compared.
#include "base/poll.h"
#include "plugins/torch/functions.h"
#include "plugins/torch/interop/c10d_p2p.h"
#include "plugins/torch/interop/gloo_threads.h"
#include "plugins/torch/tensor/dtype.h"
#include "store/store.h"

namespace ddpffi {
namespace {

std::vector<std::vector<at::Tensor>> wrap_list(BytesList list) {
  std::vector<std::vector<at::Tensor>> wrapped(list.empty() ? 0 : 1);
  for (const Bytes& bytes : list) wrapped[0].push_back(wrap_for_gloo(bytes));
  return wrapped;
}

// Gloo gets no timeout, because only our own can name the late ranks.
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
  return {wrap_for_gloo(data, scalar_type_of(real_part(dtype)))};
}

// A list of parts as the one tensor that all-to-all takes. It is a copy unless they are adjacent.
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

// The interfaces that a stock rank would use. Gloo connects on each, so all ranks need as many.
TorchGlooContext::Devices c10d_devices() {
  TorchGlooContext::Devices devices;
  const char* variable = getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(variable != nullptr ? variable : "");
  for (std::string name; std::getline(names, name, ',');) {
    devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
  }
  if (devices.empty()) devices.push_back(c10d::ProcessGroupGloo::createDefaultDevice());
  return devices;
}

bool c10d_reduces(Dtype dtype, int32_t op) {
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

// Uses the keys of stock torch.distributed's default group. Stock puts them under one more prefix
// when it made the store itself, which we cannot know, so this writes and reads both.
class C10dSetupStore final : public GlooStore {
 public:
  C10dSetupStore(Team team, Millis timeout, const Store& store, std::shared_ptr<GlooPorts> ports)
      : team_(std::move(team)),
        ports_(std::move(ports)),
        timeout_(timeout),
        stores_{store.with_prefix("default_pg/0//cpu/"), store.with_prefix("0//cpu/")} {
    store.admit_stock_clients();
  }

  void set(const std::string& key, const std::string& value) override {
    for (const Store& store : stores_) store.set(key, value);
  }
  std::string get(const std::string& key) override {
    WaitContext waiter(team_, "connecting the backend", timeout_);
    std::optional<std::string>& value = found_[key];
    const auto is_found = [&] {
      for (const Store& store : stores_) value = value ? value : store.try_get(key);
      if (!value) waiter.check(team_, WaitContext::kNobody, [&] { return team_.others(); });
      return value.has_value();
    };
    poll_until(kForever, is_found, Backoff(Millis(5)));
    ports_->note_peers(value.value_or(""), -1);
    return value.value_or("");
  }

 private:
  const Team team_;
  const std::shared_ptr<GlooPorts> ports_;
  const Millis timeout_;
  std::vector<Store> stores_;
  std::map<std::string, std::optional<std::string>> found_;
};

Gloo::Connect connect_as_stock(const Team& team, const WaitContext& waiter, const Store& store,
                               const std::shared_ptr<GlooPorts>& ports) {
  const Millis timeout = Gloo::setup_timeout(waiter);
  const GlooSetup setup{static_cast<int>(team.rank()), static_cast<int>(team.size()), "",
                        std::make_shared<C10dSetupStore>(team, timeout, store, ports), timeout};
  return [setup] { return std::make_unique<TorchGlooContext>(setup, c10d_devices(), 2); };
}

// One of Gloo's own collectives. With no links there are no ticks, so its wait ends by itself.
class StockCollective final : public GlooTransfer {
 public:
  explicit StockCollective(WaitContext& waiter) : waiter_(waiter) {}

  bool wait(Millis /*timeout*/) override { return done.wait_for(waiter_.next_sleep()); }
  void wake() override { done.wake(); }

  Future<> done;

 private:
  WaitContext& waiter_;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(const Team& team, WaitContext& waiter, const Store& store)
      : Transport(team),
        gloo_(team, waiter, *ports_, connect_as_stock(team, waiter, store, ports_)) {}

  const char* name() const override { return "gloo"; }
  bool compares_calls() const override { return false; }
  std::unique_ptr<P2p> make_p2p() { return std::make_unique<C10dP2p>(gloo_, context_); }

  void barrier(Call& call) override {
    run(call, [](auto& gloo) { return gloo.barrier(untimed<c10d::BarrierOptions>()); });
  }

  void broadcast(Call& call, Bytes data, int64_t root) override {
    std::vector tensors{wrap_for_gloo(data)};
    auto options = untimed<c10d::BroadcastOptions>();
    options.rootRank = root;
    run(call, [&](auto& gloo) { return gloo.broadcast(tensors, options); });
  }

  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override {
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

  void all_gather(Call& call, BytesList outputs, Bytes input) override {
    if (input.empty()) return Transport::all_gather(call, outputs, input);
    auto results = wrap_list(outputs);
    std::vector tensors{wrap_for_gloo(input)};
    run(call, [&](auto& gloo) {
      return gloo.allgather(results, tensors, untimed<c10d::AllgatherOptions>());
    });
  }

  void gather(Call& call, BytesList outputs, Bytes input, int64_t root) override {
    auto results = wrap_list(outputs);
    std::vector tensors{wrap_for_gloo(input)};
    auto options = untimed<c10d::GatherOptions>();
    options.rootRank = root;
    run(call, [&](auto& gloo) { return gloo.gather(results, tensors, options); });
  }

  void scatter(Call& call, Bytes output, BytesList inputs, int64_t root) override {
    std::vector results{wrap_for_gloo(output)};
    auto tensors = wrap_list(inputs);
    auto options = untimed<c10d::ScatterOptions>();
    options.rootRank = root;
    run(call, [&](auto& gloo) { return gloo.scatter(results, tensors, options); });
  }

  // Stock all-reduces a copy of each tensor that it was given, and keeps its own part.
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override {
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

  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override {
    std::vector tensors = wrap_numbers(data, reduction.dtype);
    auto options = untimed<c10d::AllreduceOptions>();
    options.reduceOp = gloo_op(reduction);
    run(call, [&](auto& gloo) { return gloo.allreduce(tensors, options); });
    finish_average(data, reduction);
  }

  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override {
    // Gloo overwrites the tensors of the other ranks too, so those pass a copy.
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

 private:
  template <class Start>
  void run(Call& call, const Start& start) {
    // Gloo's threads inherit this thread's state, and must not call into a Python mode.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    const c10::intrusive_ptr<c10d::Work> work = start(context_.backend());
    const auto future = work->getFuture();
    StockCollective collective(call.waiter);
    future->addCallback(
        [set = collective.done.package([] {})](c10::ivalue::Future&) mutable { set(); });
    try {
      gloo_.wait(collective, call.waiter, WaitContext::kNobody, team().others());
    } catch (...) {
      // Gloo's threads may still use the caller's memory.
      wait_until_done_or_stranded(collective.done);
      if (!collective.done.is_ready()) context_.leak();
      throw;
    }
    if (future->hasError()) {
      throw gloo_.explain(Error(DDP_ERROR_INTERNAL, future->tryRetrieveErrorMessage()));
    }
  }

  const std::shared_ptr<GlooPorts> ports_ = std::make_shared<GlooPorts>();
  Gloo gloo_;
  TorchGlooContext& context_ = static_cast<TorchGlooContext&>(gloo_.context());
};

}  // namespace

void require_c10d_support(const Request& request) {
  const auto refuse = [&](const char* what) {
    fail(DDP_ERROR_UNSUPPORTED, describe(request), ": ", what,
         " not possible beside stock torch.distributed ranks");
  };
  const Tensor* first = request.any_tensor();
  if (first == nullptr) return;
  if (first->sparse) refuse("sparse tensors are");
  if (request.reduces() && !c10d_reduces(first->dtype, request.reduce_op)) {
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

std::unique_ptr<Transport> make_c10d_transport(const Team& team, WaitContext& waiter,
                                               const Store& store) {
  return std::make_unique<C10dTransport>(team, waiter, store);
}

std::unique_ptr<P2p> make_c10d_p2p(Transport& transport) {
  return static_cast<C10dTransport&>(transport).make_p2p();
}

}  // namespace ddpffi
