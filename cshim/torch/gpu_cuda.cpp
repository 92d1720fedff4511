#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <map>

#include "base/process.h"
#include "collective/runner.h"
#include "group/gpu.h"
#include "torch/aten.h"
#include "torch/compat/nccl_backend.h"
#include "torch/gpu_collectives.h"
#include "torch/setup_store.h"

namespace ddpffi {

// An event on the caller's stream, for each GPU that holds one of a request's tensors.
struct StreamMarks {
  std::map<c10::DeviceIndex, c10::Event> events;
};

namespace {

c10::Device gpu(int64_t device_id) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device_id)};
}

bool uses_nccl(const GroupOptions& options) {
  return !options.join_stock && (options.backend == "auto" || options.backend == "nccl");
}

// The same in every process, whatever its CUDA_VISIBLE_DEVICES.
std::string uuid_of(int64_t device_id) {
  const auto& uuid = at::cuda::getDeviceProperties(gpu(device_id).index())->uuid;
  static_assert(sizeof uuid.bytes == kGpuUuidSize);
  return {std::begin(uuid.bytes), std::end(uuid.bytes)};
}

// Nothing wakes us when a GPU is done, so this spins at first and then naps.
void poll_until(Watch& watch, const std::function<bool()>& is_done) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point checked = start; !is_done();) {
    const Clock::time_point now = Clock::now();
    if (now - checked > Millis(10)) {
      checked = now;
      watch.check(watch.group(), Watch::kNobody, [&] { return Ranks{watch.group().rank()}; });
    }
    if (now - start < Millis(1)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

void wait_for_callers_streams(Watch& watch, const Request& request) {
  for (const auto& mark : request.marks->events) {
    // Else a new thread would make a context on GPU 0.
    const c10::DeviceGuard device(gpu(mark.first));
    poll_until(watch, [&] { return mark.second.query(); });
  }
}

// Makes streams current, and waits for them at the end, so that nothing is written after a call.
class OnStreams {
 public:
  explicit OnStreams(std::vector<c10::Stream> streams)
      : streams_(std::move(streams)), device_(streams_[0].device()), current_(streams_) {}

  void run(const std::function<void()>& body) const {
    try {
      body();
    } catch (...) {
      synchronize();
      throw;
    }
    synchronize();
  }

 private:
  void synchronize() const {
    for (const c10::Stream& stream : streams_) stream.synchronize();
  }

  std::vector<c10::Stream> streams_;
  c10::DeviceGuard device_;
  c10::MultiStreamGuard current_;
};

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(Team team, const GroupOptions& options) : team_(std::move(team)), options_(options) {}

  void prepare(Request& request) override {
    auto marks = std::make_shared<StreamMarks>();
    for (const Tensors* list : {&request.outputs, &request.inputs}) {
      for (const Tensor& tensor : *list) {
        const c10::DeviceIndex id = gpu(tensor.device_id).index();
        require_gpu("a CUDA tensor", tensor.device_id);
        // Refuses plain memory that torch cannot describe.
        as_aten(tensor);
        const auto [mark, is_new] = marks->events.try_emplace(id, c10::kCUDA);
        if (!is_new) continue;
        require(request.stream == nullptr || marks->events.size() == 1, request.name(),
                ": with a stream, all tensors must be on one GPU");
        auto* given = static_cast<cudaStream_t>(request.stream);
        mark->second.record(given != nullptr ? c10::cuda::getStreamFromExternal(given, id)
                                             : c10::cuda::getCurrentCUDAStream(id));
      }
    }
    request.marks = std::move(marks);
  }

  void run(Transport& transport, Call& call, const Request& request) override {
    wait_for_callers_streams(call.watch, request);
    if (uses_nccl(options_) && suits_nccl(request)) return run_on_nccl(transport, call, request);
    OnStreams(streams_for(request)).run([&] {
      const HostCopy copy(request, team_.rank());
      run_collective(transport, call, copy.request());
      copy.write_back();
    });
  }

  std::function<void()> move_to_host(Request& request) override {
    Watch watch(team_, request.name(), request.timeout, Watch::kTransfer);
    wait_for_callers_streams(watch, request);
    const std::vector<c10::Stream> streams = streams_for(request);
    std::shared_ptr<HostCopy> copy;
    OnStreams(streams).run([&] { copy = std::make_shared<HostCopy>(request, team_.rank()); });
    request = copy->request();
    return [streams, copy] { OnStreams(streams).run([&] { copy->write_back(); }); };
  }

  void close() override {
    // A call that is stuck in NCCL's set-up never lets go.
    const std::unique_lock lock(nccl_mutex_, std::chrono::seconds(2));
    if (!lock || !nccl_) return;
    // Unlike shutdown(), this waits for no peer. It loses nothing, as each call ends in a barrier.
    try {
      nccl_->abort();
      nccl_.reset();
    } catch (...) {
      // The driver has gone, as at exit, and the destructor would end the process.
      [[maybe_unused]] const auto* leaked = nccl_.release();
    }
  }

 private:
  std::vector<c10::Stream> streams_for(const Request& request,
                                       std::optional<c10::Device> first = std::nullopt) {
    std::vector<c10::Stream> streams;
    const std::lock_guard lock(streams_mutex_);
    const auto add = [&](c10::DeviceIndex id) {
      auto known = streams_.find(id);
      if (known == streams_.end()) {
        known = streams_.emplace(id, c10::cuda::getStreamFromPool(true, id)).first;
      }
      streams.push_back(known->second);
    };
    if (first) add(first->index());
    for (const auto& [id, event] : request.marks->events) {
      if (gpu(id) != first) add(id);
    }
    return streams;
  }

  // On the bound GPU, or else that of the first call's tensor.
  c10::intrusive_ptr<NcclBackend> connect(Watch& watch, const Request& request) {
    team_.health().throw_if_failed();
    if (nccl_) return nccl_;
    const int32_t id = options_.cuda_device.value_or(request.any_tensor()->device_id);
    require_enough_gpus(team_.all_gather(uuid_of(id), watch));
    const auto settings = NcclBackend::Options::create(true);
    // Our own waits must time out first.
    settings->timeout = options_.timeout + std::chrono::minutes(1);
    settings->group_name = "ddpffi-" + team_.all_gather(random_token(), watch)[0];
    nccl_ = c10::make_intrusive<NcclBackend>(c10::make_intrusive<LinkedSetupStore>(team_, watch),
                                             static_cast<int>(team_.rank()),
                                             static_cast<int>(team_.size()), settings);
    keep_watchdog_out(*nccl_);
    auto nccl = nccl_;
    nccl->setBoundDeviceId(gpu(id));
    nccl->eagerConnectSingleDevice(gpu(id));
    return nccl;
  }

  void run_on_nccl(Transport& transport, Call& call, const Request& request) {
    // NCCL compares no calls, and can block beyond our reach while a peer is missing.
    transport.barrier(call);
    const std::lock_guard lock(nccl_mutex_);
    const auto nccl = connect(call.watch, request);
    const c10::Device device = nccl->getBoundDeviceId().value();
    const WaitForWork wait = [&](c10d::Work& work) {
      try {
        poll_until(call.watch, [&] { return work.isCompleted(); });
        work.wait();
        if (const auto failure = work.exception()) std::rethrow_exception(failure);
      } catch (...) {
        // Ends the kernel while its buffers are still there.
        close();
        throw;
      }
    };
    OnStreams(streams_for(request, device)).run([&] {
      run_on_backend(*nccl, device, wait, request);
    });
    // Our kernel can end before the peers have what it sent, and we may close next.
    transport.barrier(call);
  }

  const Team team_;
  const GroupOptions options_;

  std::mutex streams_mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  // Recursive, because a signal handler can close the group inside a wait.
  std::recursive_timed_mutex nccl_mutex_;
  c10::intrusive_ptr<NcclBackend> nccl_;
};

}  // namespace

bool cuda_is_built() { return true; }

int64_t gpu_count() { return c10::cuda::device_count(); }

void require_gpu(const char* user, std::optional<int64_t> device_id) {
  const int64_t count = gpu_count();
  if (count == 0) {
    std::string reason = "none is visible";
    try {
      c10::cuda::device_count_ensure_non_zero();
    } catch (...) {
      reason = current_error().what();
    }
    fail(DDP_ERROR_UNSUPPORTED, user, " needs a CUDA GPU, but there is none: ", reason);
  }
  require(!device_id || (*device_id >= 0 && *device_id < count), user, ": there is no GPU ",
          device_id.value_or(0), "; the number of devices is ", count, ", so ids go from 0 to ",
          count - 1);
  // A host without torch has not started its allocator.
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

void set_current_gpu(int64_t device_id) {
  require_gpu("cuda_set_device", device_id);
  c10::cuda::set_device(gpu(device_id).index());
}

void empty_gpu_cache() {
  require_gpu("cuda_empty_cache");
  c10::cuda::CUDACachingAllocator::emptyCache();
}

std::string gpu_choices(const GroupOptions& options) {
  if (!uses_nccl(options)) return "";
  if (options.cuda_device) return uuid_of(*options.cuda_device);
  std::string all;
  for (int64_t id = 0; options.backend == "nccl" && id < gpu_count(); ++id) all += uuid_of(id);
  return all;
}

std::unique_ptr<GpuBackend> make_gpu_backend(const Team& team, const GroupOptions& options) {
  return std::make_unique<CudaBackend>(team, options);
}

}  // namespace ddpffi
