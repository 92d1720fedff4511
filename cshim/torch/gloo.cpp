#include "transport/network/gloo.h"

#include <ATen/ops/from_blob.h>

#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/process.h"
#include "base/scope_exit.h"
#include "tensor/layout.h"
#include "torch/dtype.h"
#include "torch/gloo_threads.h"
#include "torch/setup_store.h"

namespace ddpffi {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;
using Devices = std::vector<std::shared_ptr<gloo::transport::Device>>;

// Our own wait must run out before Gloo's, because only ours can say who is late.
constexpr Millis kMargin{5000};

at::Tensor wrap(Bytes bytes, Dtype dtype = DDP_UINT8) {
  // Gloo takes a null pointer for a missing buffer.
  static std::max_align_t nothing;
  return at::from_blob(bytes.empty() ? static_cast<void*>(&nothing) : bytes.data(),
                       {static_cast<int64_t>(bytes.size() / dtype_size(dtype))},
                       at::TensorOptions(scalar_type_of(dtype)));
}

std::vector<std::vector<at::Tensor>> wrap_list(BytesList list) {
  std::vector<std::vector<at::Tensor>> wrapped(list.empty() ? 0 : 1);
  for (const Bytes& bytes : list) wrapped[0].push_back(wrap(bytes));
  return wrapped;
}

// Our own waits keep the time, so that they can say who is late.
template <class Options>
Options untimed() {
  Options options;
  options.timeout = kForever;
  return options;
}

// DdpReduceOp has c10d's numbers.
c10d::ReduceOp c10d_op(DdpReduceOp op) { return static_cast<c10d::ReduceOp::RedOpType>(op); }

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

// Lets a thread wait for something that another finishes.
class Signal {
 public:
  void wake() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }
  void sleep_unless(const std::atomic<bool>& done, Millis longest) {
    std::unique_lock lock(mutex_);
    if (!done) changed_.wait_for(lock, longest);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

class GlooTransfer final : public Gloo::Transfer {
 public:
  GlooTransfer(WorkPointer work, bool sending, int64_t peer)
      : work_(std::move(work)), sending_(sending), peer_(peer) {}

  int64_t wait(Millis timeout) override {
    if (!work_->wait(timeout)) fail(DDP_ERROR_ABORTED, "the transfer was cancelled");
    return sending_ ? -1 : work_->sourceRank();
  }
  void cancel() override { work_->abort(); }
  int64_t peer() const { return peer_; }

 private:
  WorkPointer work_;
  bool sending_;
  int64_t peer_;
};

class GlooBackend final : public Gloo {
 public:
  GlooBackend(BackendPointer backend, std::shared_ptr<Mesh> mesh, Watch::Need need)
      : backend_(std::move(backend)), mesh_(std::move(mesh)), need_(need) {}
  GlooBackend(const GlooBackend&) = delete;
  GlooBackend& operator=(const GlooBackend&) = delete;
  ~GlooBackend() override {
    // Gloo's destructor would wait for the stranded thread.
    if (stranded_) backend_.release();
  }

  void barrier(Watch& watch) override {
    run(watch, [&] { return backend_->barrier(untimed<c10d::BarrierOptions>()); });
  }

  void broadcast(Watch& watch, Bytes data, int64_t root) override {
    std::vector tensors{wrap(data)};
    auto options = untimed<c10d::BroadcastOptions>();
    options.rootRank = root;
    run(watch, [&] { return backend_->broadcast(tensors, options); });
  }

  void all_reduce(Watch& watch, Bytes data, Dtype dtype, DdpReduceOp op) override {
    std::vector tensors{wrap(data, dtype)};
    auto options = untimed<c10d::AllreduceOptions>();
    options.reduceOp = c10d_op(op);
    run(watch, [&] { return backend_->allreduce(tensors, options); });
  }

  void reduce(Watch& watch, Bytes data, int64_t root, Dtype dtype, DdpReduceOp op) override {
    std::vector tensors{wrap(data, dtype)};
    auto options = untimed<c10d::ReduceOptions>();
    options.reduceOp = c10d_op(op);
    options.rootRank = root;
    run(watch, [&] { return backend_->reduce(tensors, options); });
  }

  void all_gather(Watch& watch, BytesList outputs, Bytes input) override {
    auto results = wrap_list(outputs);
    std::vector tensors{wrap(input)};
    run(watch,
        [&] { return backend_->allgather(results, tensors, untimed<c10d::AllgatherOptions>()); });
  }

  void gather(Watch& watch, BytesList outputs, Bytes input, int64_t root) override {
    auto results = wrap_list(outputs);
    std::vector tensors{wrap(input)};
    auto options = untimed<c10d::GatherOptions>();
    options.rootRank = root;
    run(watch, [&] { return backend_->gather(results, tensors, options); });
  }

  void scatter(Watch& watch, Bytes output, BytesList inputs, int64_t root) override {
    std::vector results{wrap(output)};
    auto tensors = wrap_list(inputs);
    auto options = untimed<c10d::ScatterOptions>();
    options.rootRank = root;
    run(watch, [&] { return backend_->scatter(results, tensors, options); });
  }

  void all_to_all(Watch& watch, BytesList outputs, BytesList inputs) override {
    Joined received(outputs);
    Joined sent(inputs);
    sent.read_parts();
    at::Tensor output = wrap(received.whole);
    at::Tensor input = wrap(sent.whole);
    run(watch, [&] {
      return backend_->alltoall_base(output, input, received.sizes, sent.sizes,
                                     untimed<c10d::AllToAllOptions>());
    });
    received.write_parts();
  }

  std::unique_ptr<Transfer> post(bool sending, int64_t peer, int64_t tag, Bytes data) override {
    std::vector tensors{wrap(data)};
    const auto rank = static_cast<int>(peer);
    const auto slot = static_cast<int>(tag);
    try {
      return std::make_unique<GlooTransfer>(sending ? backend_->send(tensors, rank, slot)
                                            : peer == DDP_ANY_SOURCE
                                                ? backend_->recvAnysource(tensors, slot)
                                                : backend_->recv(tensors, rank, slot),
                                            sending, peer);
    } catch (...) {
      throw explain(current_error());
    }
  }

  void await(Watch& watch, Transfer& transfer) override {
    std::atomic<bool> done{false};
    std::optional<Error> error;
    // Gloo's own wait cannot be polled.
    std::thread waiter = start_library_thread("ddpffi-p2p", [&] {
      try {
        transfer.wait(kForever);
      } catch (...) {
        error = current_error();
      }
      done = true;
      signal_->wake();
    });
    const ScopeExit join([&] { waiter.join(); });
    wait_until(done, watch, Watch::kSuspectsMissing, {static_cast<GlooTransfer&>(transfer).peer()},
               [&] { transfer.cancel(); });
    if (error) throw explain(*error);
  }

  // Gloo has no working abort, but a receive that times out closes all connections.
  void sever() override {
    constexpr int kUnusedTag = INT32_MAX - 7;
    const auto time_out = [this] {
      for (const int64_t peer : mesh_->others()) {
        std::byte unused{};
        try {
          std::vector tensors{wrap({&unused, 1})};
          backend_->recv(tensors, static_cast<int>(peer), kUnusedTag)->wait(Millis(1));
        } catch (...) {  // NOLINT(bugprone-empty-catch): it timed out, or was closed already
        }
      }
    };
    // Gloo's write to a dead peer raises SIGPIPE, which our threads block.
    start_library_thread("ddpffi-sever", time_out).join();
  }

  void wake() override { signal_->wake(); }

 private:
  template <class Start>
  void run(Watch& watch, const Start& start) {
    // Gloo's threads inherit this thread's state, and must not call into a Python mode.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    const WorkPointer work = start();
    const auto future = work->getFuture();
    const auto done = std::make_shared<std::atomic<bool>>(false);
    future->addCallback([done, signal = signal_](c10::ivalue::Future&) {
      *done = true;
      signal->wake();
    });
    wait_until(*done, watch, need_, mesh_->others(), [&] {
      wait_until_done_or_stranded(*done);
      if (!*done) stranded_ = true;
    });
    if (future->hasError()) {
      throw explain(Error(DDP_ERROR_INTERNAL, future->tryRetrieveErrorMessage()));
    }
  }

  // On failure `drain` runs with all connections closed, and sees to it that Gloo lets go.
  void wait_until(const std::atomic<bool>& done, Watch& watch, Watch::Need need,
                  const Ranks& awaited, const std::function<void()>& drain) {
    try {
      for (;;) {
        signal_->sleep_unless(done, watch.next_sleep());
        if (done) return;
        watch.check(need, [&] { return done ? Ranks() : awaited; });
      }
    } catch (...) {
      // The peers hear the cause first, or they would blame us for the closed connections.
      const Error error = mesh_->fail(current_error());
      sever();
      drain();
      throw Error(error);
    }
  }

  Error explain(const Error& gloo_error) {
    const Error unexplained(DDP_ERROR_PEER_LOST, concat("Gloo failed: ", gloo_error.what()));
    Error error = mesh_->fail(await_cause(mesh_->health()).value_or(unexplained));
    sever();
    return error;
  }

  BackendPointer backend_;
  std::shared_ptr<Mesh> mesh_;
  Watch::Need need_;
  bool stranded_ = false;
  std::shared_ptr<Signal> signal_ = std::make_shared<Signal>();
};

// The constructor cannot be interrupted, so it gets a thread that can be left behind. Gloo's own
// threads then inherit that thread's blocked signals.
BackendPointer construct(Mesh& mesh, Millis timeout, c10::intrusive_ptr<c10d::Store> store,
                         std::function<Devices()> make_devices) {
  const auto task = std::make_shared<std::packaged_task<BackendPointer()>>(
      [store = std::move(store), make_devices = std::move(make_devices), timeout,
       rank = static_cast<int>(mesh.rank()), size = static_cast<int>(mesh.size())] {
        auto options = c10d::ProcessGroupGloo::Options::create(timeout + kMargin);
        options->devices = make_devices();
        return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
      });
  std::future<BackendPointer> result = task->get_future();
  std::thread thread = start_library_thread("ddpffi-gloo", [task] { (*task)(); });
  try {
    Watch watch(mesh, "connecting Gloo", timeout);
    while (result.wait_for(watch.next_sleep()) != std::future_status::ready) {
      watch.check(Watch::kKnowsNothing, [&] { return mesh.others(); });
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  try {
    return result.get();
  } catch (...) {
    throw await_cause(mesh.health()).value_or(current_error());
  }
}

// The interfaces that a stock rank would use: each has a context of its own, so the count matters.
Devices stock_devices() {
  Devices devices;
  const char* variable = getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(variable != nullptr ? variable : "");
  for (std::string name; std::getline(names, name, ',');) {
    devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
  }
  if (devices.empty()) devices.push_back(c10d::ProcessGroupGloo::createDefaultDevice());
  return devices;
}

}  // namespace

std::unique_ptr<Gloo> Gloo::connect(const std::shared_ptr<Mesh>& mesh, Millis timeout,
                                    const std::string& address, bool ends_together) {
  BackendPointer backend = construct(
      *mesh, timeout, c10::make_intrusive<MeshSetupStore>(mesh, timeout + kMargin),
      [address] { return Devices{c10d::ProcessGroupGloo::createDeviceForHostname(address)}; });
  return std::make_unique<GlooBackend>(
      std::move(backend), mesh, ends_together ? Watch::kNeedsEveryone : Watch::kKnowsNothing);
}

std::unique_ptr<Gloo> Gloo::join_stock(const std::shared_ptr<Mesh>& mesh, Millis timeout,
                                       const Store& store) {
  BackendPointer backend = construct(
      *mesh, timeout, c10::make_intrusive<StockSetupStore>(mesh, timeout, store), stock_devices);
  return std::make_unique<GlooBackend>(std::move(backend), mesh, Watch::kKnowsNothing);
}

}  // namespace ddpffi
