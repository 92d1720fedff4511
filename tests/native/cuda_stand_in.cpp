#include "cuda_stand_in.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <shared_mutex>

#include "base/error.h"
#include "base/executor.h"
#include "base/process.h"
#include "base/scope_exit.h"
#include "base/variables.h"
#include "stand_in_allocator.h"
#include "tensor/kernels.h"
#include "tensor/owned.h"

namespace ddpffi::stand_in {
namespace {

constexpr int kStocksCommunicator = 0;

// What the ranks share.
struct Job {
  struct Port {
    std::atomic<bool> is_connected;
    // Twice the kernels that have ended, and one more while the next one's data is here.
    std::atomic<int> progress;
    std::array<size_t, kGpus> offsets;
    std::array<std::byte, 1 << 16> data;
  };
  std::atomic<int> last_communicator;
  std::array<std::array<Port, kGpus>, 16> ports;
};

Job* job = nullptr;
int32_t own_rank = 0;
int32_t job_size = 0;
std::atomic<int> connections{0};
std::atomic<int> kernels_ended{0};
std::atomic<int64_t> launches{0};
std::atomic<int64_t> elements_written{0};
std::atomic<bool> connections_stall{false};
std::atomic<bool> nccl_fails{false};
std::atomic<bool> exits_on_deadlock{false};
std::atomic<Cuda::Issuer> c10d_issuer{nullptr};
CachingAllocator* allocator = nullptr;
// Held by the NCCL kernel that is running.
std::mutex whole_gpu;
// Held by empty_cache(), which thus blocks other threads' queries of events and their copies.
std::shared_mutex driver;
thread_local int32_t thread_device = 0;
thread_local std::map<int32_t, int64_t> current_streams;
// The launches that wait for the end of this thread's open group.
thread_local std::vector<std::function<void()>>* open_group_calls = nullptr;

// The communicator of each NCCL kernel, in the order of issue.
struct Issued {
  std::vector<int> communicators;
};

int note_issued(int communicator) {
  auto issued = ProcessWide<Issued>::lock();
  issued->communicators.push_back(communicator);
  return static_cast<int>(issued->communicators.size()) - 1;
}

bool has_implicit_order() {
  static const bool is_set = variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  return is_set;
}

void count_launch(int64_t elements) {
  ++launches;
  elements_written += elements;
}

void enter_driver() { const std::shared_lock lock(driver); }

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

// By id. The first of them are the GPUs' default streams.
struct Streams {
  std::mutex mutex;
  std::deque<Executor> all;

  int64_t add() {
    const std::lock_guard lock(mutex);
    all.emplace_back("stream");
    return std::ssize(all) - 1;
  }
};
Streams* streams = nullptr;

class LateEvent final : public Event {
 public:
  explicit LateEvent(Stream stream) : Event(stream.device) {
    queue(stream, [passed = passed_] { *passed = true; });
  }
  bool has_passed() const override {
    enter_driver();
    return *passed_;
  }
  void precede(Stream stream) const override {
    queue(stream, [event = *this] { event.wait(); });
  }
  void wait() const {
    while (!*passed_) nap();
  }

 private:
  std::shared_ptr<std::atomic<bool>> passed_ = std::make_shared<std::atomic<bool>>();
};

void synchronize(Stream stream) { LateEvent(stream).wait(); }

// What a kernel sees: an address, and no owner.
Tensor bare(Tensor tensor) {
  tensor.device_type = DDP_DEVICE_CPU;
  tensor.owner = nullptr;
  return tensor;
}

void copy_bytes(std::byte* to, const std::byte* from, size_t size) { std::copy_n(from, size, to); }

class NcclKernel {
 public:
  NcclKernel(int communicator, int index, NcclCall call, std::shared_ptr<std::atomic<bool>> aborted)
      : communicator_(communicator),
        index_(index),
        call_(std::move(call)),
        aborted_(std::move(aborted)) {}

  void operator()() const {
    if (is_ordered_) {
      while (kernels_ended != place_) nap();
    } else if ((communicator_ + own_rank) % 2 == 1) {
      std::this_thread::sleep_for(Millis(5));
    }
    const std::lock_guard alone(whole_gpu);
    const ScopeExit ended([] { ++kernels_ended; });
    Job::Port& own = (*ports_)[own_rank];
    size_t size = call_.kind == NcclCall::kReduceScatter ? part() * job_size : part();
    for (size_t peer = 0; peer < call_.sent.size(); size += call_.sent[peer++])
      own.offsets[peer] = size;
    require(size <= own.data.size(), "the stand-in takes no call of ", size, " bytes");
    copy_bytes(own.data.data(), call_.input, size);
    if (call_.op == DDP_PREMUL_SUM) premultiply(own.data.data(), size);
    if (meet(2 * index_ + 1)) receive();
    if (!meet(2 * index_ + 2)) std::fill_n(call_.output, part(), std::byte{kGarbage});
  }

 private:
  size_t part() const { return call_.count * dtype_size(call_.dtype); }

  // As in NCCL, the factor has the values' dtype.
  void premultiply(std::byte* values, size_t size) const {
    double factor = 0;
    copy_values(plain_tensor(&factor, DDP_FLOAT64, {}), scalar_of(call_.factor, call_.dtype));
    const auto count = static_cast<int64_t>(size / dtype_size(call_.dtype));
    scale_values(plain_tensor(values, call_.dtype, {&count, 1}), factor);
  }

  bool waits_for_us_elsewhere(int32_t peer) const {
    return std::ranges::any_of(job->ports, [&](const auto& ports) {
      return &ports != ports_ && ports[peer].progress > ports[own_rank].progress;
    });
  }

  bool meet(int progress) const {
    if (*aborted_) return false;
    (*ports_)[own_rank].progress = progress;
    for (int32_t peer = 0; peer < job_size; ++peer) {
      for (; (*ports_)[peer].progress < progress; nap()) {
        if (*aborted_) return false;
        if (exits_on_deadlock && waits_for_us_elsewhere(peer) &&
            (*ports_)[peer].progress < progress) {
          std::cout << "the ranks' NCCL calls differ in order\n" << std::flush;
          _exit(kOrderDiffers);
        }
      }
    }
    return true;
  }

  void receive() const {
    std::vector<const std::byte*> sources;
    std::byte* output = call_.output;
    for (int32_t peer = 0; peer < job_size; ++peer) {
      const Job::Port& port = (*ports_)[peer];
      const std::byte* data = port.data.data();
      if (call_.kind == NcclCall::kAllGather) {
        copy_bytes(output + peer * part(), data, part());
      } else if (call_.kind == NcclCall::kExchange) {
        copy_bytes(output, data + port.offsets[own_rank], call_.received[peer]);
        output += call_.received[peer];
      } else if (call_.kind == NcclCall::kBroadcast) {
        if (peer == call_.root) copy_bytes(output, data, part());
      } else if (call_.kind != NcclCall::kReduce || own_rank == call_.root) {
        sources.push_back(call_.kind == NcclCall::kReduceScatter ? data + own_rank * part() : data);
      }
    }
    if (sources.empty() || part() == 0) return;
    const DdpReduceOp op = call_.op == DDP_PREMUL_SUM ? DDP_SUM : call_.op;
    find_kernel(call_.dtype, op)(output, sources, part(), {call_.dtype, op, 1, {}});
  }

  int communicator_;
  std::array<Job::Port, kGpus>* ports_ = &job->ports.at(communicator_);
  int index_;
  int place_ = note_issued(communicator_);
  bool is_ordered_ = has_implicit_order();
  NcclCall call_;
  std::shared_ptr<std::atomic<bool>> aborted_;
};

class SlowNccl final : public Nccl {
 public:
  explicit SlowNccl(int communicator) : communicator_(communicator) {
    ++connections;
    job->ports.at(communicator)[own_rank].is_connected = !connections_stall;
    while (variable("NCCL_COMM_BLOCKING") == "1" && !is_connected()) nap();
  }
  SlowNccl(const SlowNccl&) = delete;
  SlowNccl& operator=(const SlowNccl&) = delete;
  ~SlowNccl() override {  // NOLINT(bugprone-exception-escape): ending the process fails the test.
    *aborted_ = true;
    synchronize_device();
  }

  bool is_ready() override {
    if (launch_) {
      if (nccl_fails) fail(DDP_ERROR_SYSTEM, "NCCL failed");
      std::exchange(launch_, nullptr)();
      return false;
    }
    return is_connected();
  }

  void issue(const NcclCall& call, Stream stream) override {
    require(!launch_ && is_ready(), "NCCL was called before it was ready");
    launch_ = [=, this] { queue(stream, NcclKernel(communicator_, calls_++, call, aborted_)); };
    if (open_group_calls != nullptr) open_group_calls->push_back(std::exchange(launch_, nullptr));
  }

 private:
  bool is_connected() const {
    return std::all_of(job->ports[communicator_].begin(),
                       job->ports[communicator_].begin() + job_size,
                       [](const Job::Port& port) { return port.is_connected.load(); });
  }

  const int communicator_;
  int calls_ = 0;
  std::function<void()> launch_;
  const std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>();
};

class LateCuda final : public Cuda {
 public:
  int32_t device_count() override { return kGpus; }
  void start() override {}
  std::vector<int32_t> devices_in_use() override { return {own_rank}; }
  std::string uuid(int32_t device) override {
    return std::string(kUuidSize, static_cast<char>('a' + device));
  }
  int32_t current_device() override { return thread_device; }
  void set_device(int32_t device) override { thread_device = device; }
  void empty_cache() override {
    const std::lock_guard lock(driver);
    synchronize_device();
  }

  Stream current_stream(int32_t device) override {
    return {device, current_streams.try_emplace(device, device).first->second};
  }
  Stream stream_of(int32_t device, void* handle) override {
    const auto address = reinterpret_cast<intptr_t>(handle);
    require(address % 16 == 0, "torch takes only a real stream's handle");
    return {device, handle == nullptr ? device : address / 16};
  }
  Stream side_stream(int32_t device) override { return {device, streams->add()}; }
  void on_streams(std::span<const Stream> given, const std::function<void()>& body) override {
    const ScopeExit restore([before = current_streams]() mutable { current_streams.swap(before); });
    for (const Stream stream : given) current_streams[stream.device] = stream.id;
    body();
  }
  std::shared_ptr<const Event> record(Stream stream) override {
    return std::make_shared<LateEvent>(stream);
  }

  bool may_be_capturing(int32_t /*device*/) override { return false; }

  void check(const Tensor& /*tensor*/) override {}

  Tensor empty_like(const Tensor& form) override {
    const auto memory = allocator->allocate(static_cast<int64_t>(form.size_in_bytes()),
                                            current_stream(form.device_id));
    Tensor tensor = plain_tensor(memory.get(), form.dtype, form.shape, form.device_id);
    tensor.owner = memory;
    return tensor;
  }

  void record_stream(const Tensor& tensor) override {
    allocator->record_stream(static_cast<std::byte*>(tensor.owner.get()),
                             current_stream(tensor.device_id));
  }

  Tensor to_cpu(const Tensor& tensor, bool with_values) override {
    Tensor host = ddpffi::empty_like(bare(tensor));
    if (with_values) copy(host, &tensor);
    return host;
  }

  // Between two GPUs, each one's stream waits for the other's, as in torch.
  void copy(const Tensor& to, const Tensor* from) override {
    enter_driver();
    const Tensor& source = from != nullptr ? *from : to;
    const bool is_from_gpu = source.device_type == DDP_DEVICE_CUDA;
    const bool is_to_gpu = to.device_type == DDP_DEVICE_CUDA;
    const Stream stream = current_stream((is_from_gpu ? source : to).device_id);
    const Stream other = current_stream((is_to_gpu ? to : source).device_id);
    count_launch(to.count);
    if (other != stream) LateEvent(other).precede(stream);
    queue(stream, [to = bare(to), source = bare(source), zeros = from == nullptr] {
      zeros ? fill_with_zeros(to) : copy_values(to, source);
    });
    if (other != stream) LateEvent(stream).precede(other);
    if (!is_from_gpu || !is_to_gpu) synchronize(stream);
  }

  void copy_batch(std::span<const std::pair<Tensor, Tensor>> pairs) override {
    std::vector<std::pair<Tensor, Tensor>> copies;
    int64_t size = 0;
    for (const auto& [to, from] : pairs) {
      require(to.dtype == pairs[0].first.dtype && from.dtype == pairs[0].second.dtype,
              "torch would launch a kernel for each pair");
      copies.emplace_back(bare(to), bare(from));
      size += to.count;
    }
    count_launch(size);
    queue(current_stream(pairs[0].first.device_id), [copies] {
      for (const auto& [to, from] : copies) copy_values(to, from);
    });
  }

  void scale(const Tensor& dense, double factor) override {
    count_launch(dense.count);
    queue(current_stream(dense.device_id),
          [=, dense = bare(dense)] { scale_values(dense, factor); });
  }

  bool has_nccl() override { return true; }
  std::string new_nccl_id() override { return std::to_string(++job->last_communicator); }
  std::unique_ptr<Nccl> connect(const std::string& id, int32_t rank, int32_t size,
                                int32_t /*device*/) override {
    require(rank == own_rank && size == job_size, "the stand-in's communicators span the job");
    return std::make_unique<SlowNccl>(std::stoi(id));
  }
  void route_c10d_calls(Issuer issuer) override { c10d_issuer = issuer; }
};

// Queues a kernel of stock's after the current stream, and returns the stream that it is on.
Stream queue_stock_kernel(const NcclCall& call, Millis delay) {
  static const Stream stream = cuda()->side_stream(own_rank);
  static int calls = 0;
  LateEvent(cuda()->current_stream(own_rank)).precede(stream);
  const auto launch = [=] {
    queue(stream,
          NcclKernel(kStocksCommunicator, calls++, call, std::make_shared<std::atomic<bool>>()),
          delay);
  };
  open_group_calls != nullptr ? open_group_calls->push_back(launch) : launch();
  return stream;
}

void dispatch_stock_call(const std::function<void()>& call) {
  const Cuda::Issuer issuer = c10d_issuer;
  issuer != nullptr ? issuer(call) : call();
}

}  // namespace

void set_up_job() {
  void* memory =
      mmap(nullptr, sizeof(Job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  job = static_cast<Job*>(memory);
}

void set_up_rank(int32_t rank, int32_t size) {
  provided_cuda = new LateCuda();
  allocator = new CachingAllocator();
  own_rank = thread_device = rank;
  job_size = size;
  streams = new Streams();
  for (int32_t device = 0; device < kGpus; ++device) streams->add();
}

void resize_job(int32_t size) {
  synchronize_device();
  job_size = size;
}

void queue(Stream stream, std::function<void()> kernel, Millis delay) {
  const std::lock_guard lock(streams->mutex);
  streams->all.at(stream.id).add([kernel = std::move(kernel), delay] {
    std::this_thread::sleep_for(delay);
    nap();
    kernel();
  });
}

void synchronize_device() {
  std::unique_lock lock(streams->mutex);
  const int64_t count = std::ssize(streams->all);
  lock.unlock();
  for (int64_t id = 0; id < count; ++id) synchronize({own_rank, id});
}

void* handle_of(Stream stream) {
  return reinterpret_cast<void*>(stream.id * 16);  // NOLINT(performance-no-int-to-ptr)
}

void stock_all_reduce(const Tensor& floats, bool is_seen) {
  const auto issue = [&] {
    const NcclCall call{NcclCall::kAllReduce, floats.data, floats.data,
                        static_cast<size_t>(floats.count), DDP_FLOAT32};
    LateEvent(queue_stock_kernel(call, Millis(0))).precede(cuda()->current_stream(own_rank));
  };
  is_seen ? dispatch_stock_call(issue) : issue();
}

void start_stock_call(Millis delay) {
  dispatch_stock_call([&] { queue_stock_kernel({NcclCall::kAllReduce, nullptr, nullptr}, delay); });
}

void in_open_group(const std::function<void()>& body) {
  std::vector<std::function<void()>> calls;
  open_group_calls = &calls;
  const ScopeExit closed([] { open_group_calls = nullptr; });
  body();
  for (const auto& launch : calls) launch();
}

Counts counts() {
  const auto nccl_calls = static_cast<int>(ProcessWide<Issued>::lock()->communicators.size());
  return {connections, nccl_calls, launches, elements_written, allocator->bytes_in_use()};
}

int64_t take_peak_bytes() { return allocator->take_peak(); }

int communicator_of(int call) { return ProcessWide<Issued>::lock()->communicators.at(call); }

void fail_nccl() { nccl_fails = true; }

void exit_on_deadlock() { exits_on_deadlock = true; }

void stall_connections() { connections_stall = true; }

}  // namespace ddpffi::stand_in
