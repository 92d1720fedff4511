#include "gpu/backend.h"

#include "collective/runner.h"
#include "gpu/devices.h"
#include "gpu/nccl_steps.h"
#include "gpu/polling.h"

namespace ddpffi {
namespace {

// A killed process can close NCCL's sockets, then free its GPU, and only then close our links.
constexpr Millis kTimeForGpuProcessToEnd{5000};

// With kNobody, for something of this rank's own.
void poll_under(WaitContext& waiter, WaitContext::Need need, const std::function<bool()>& is_done) {
  const RankSet& group = waiter.group();
  const bool is_own = need == WaitContext::kNobody || group.size() == 1;
  const auto check = [&] {
    waiter.check(group, is_own ? WaitContext::kNobody : need, [&] {
      if (is_done()) return Ranks();
      return is_own ? Ranks{group.rank()} : group.others();
    });
  };
  poll_until(kForever, is_done, GpuBackoff{check});
}

bool have_passed(const Events& events) {
  return std::ranges::all_of(events, [](const auto& event) { return event->has_passed(); });
}

Events record_each(std::span<const Stream> streams) {
  Events events;
  for (const Stream stream : streams) events.push_back(cuda()->record(stream));
  return events;
}

Stream callers_stream(int32_t device, void* handle) {
  if (handle == nullptr) return cuda()->current_stream(device);
  // cudaStreamLegacy is 1. cudaStreamPerThread is 2, and the legacy stream waits for that one.
  return cuda()->stream_of(device, reinterpret_cast<uintptr_t>(handle) <= 2 ? nullptr : handle);
}

// One for each GPU that the call uses, starting with `first`.
std::vector<Stream> side_streams(const GpuCall& gpu, Stream (*stream_on)(int32_t),
                                 std::optional<int32_t> first = {}) {
  std::vector<Stream> streams;
  if (first) streams.push_back(stream_on(*first));
  for (const auto& event : gpu.start) {
    if (event->device != first) streams.push_back(stream_on(event->device));
  }
  return streams;
}

// A request whose tensors are copied to CPU memory.
class CpuCopy {
 public:
  CpuCopy(const Request& original, int64_t rank)
      : request_(original), streams_(side_streams(*original.gpu, copy_stream)) {
    const bool outputs_are_read = original.inputs.empty() && original.reduces();
    cuda()->on_streams(streams_, [&] {
      for (Tensor& input : request_.inputs) input = cuda()->to_cpu(input, true);
      for (size_t index = 0; Tensor& output : request_.outputs) {
        const bool is_written = original.writes(index++, rank);
        Tensor copy = cuda()->to_cpu(output, !is_written || outputs_are_read);
        if (is_written) written_.emplace_back(output, copy);
        output = std::move(copy);
      }
    });
  }

  const Request& request() const { return request_; }

  void write_back() const {
    cuda()->on_streams(streams_, [&] {
      for (const auto& [output, copy] : written_) cuda()->copy(output, &copy);
    });
    poll_until(kForever, [end = record_each(streams_)] { return have_passed(end); }, GpuBackoff());
  }

 private:
  Request request_;
  std::vector<Stream> streams_;
  // Each output that is written, and its copy.
  std::vector<std::pair<Tensor, Tensor>> written_;
};

}  // namespace

// If `held` remains, a stuck kernel may still use that memory, so it is leaked and never reused.
GpuCall::~GpuCall() {
  [[maybe_unused]] static std::atomic<void*> leaked;
  if (!held.empty()) leaked = new (std::nothrow) std::vector(std::move(held));
}

std::vector<int32_t> GpuBackend::devices_of(const Request& request) const {
  if (request.awaits_gpus && uses_nccl_ && cuda() != nullptr) {
    if (!device_ && request.stream == nullptr) return cuda()->devices_in_use();
    Cuda& gpus = require_gpu("a barrier with a stream");
    return {device_ ? *device_ : gpus.current_device()};
  }
  std::vector<int32_t> devices;
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) {
      if (std::ranges::count(devices, tensor.device_id) == 0) {
        require_gpu("a CUDA tensor", tensor.device_id);
        devices.push_back(tensor.device_id);
      }
      cuda()->check(tensor);
    }
  }
  require(request.stream == nullptr || devices.size() <= 1, request.name(),
          ": with a stream, all tensors must be on one GPU");
  return devices;
}

void GpuBackend::prepare(Request& request) {
  const std::vector<int32_t> devices = devices_of(request);
  if (devices.empty()) return;
  auto gpu = std::make_shared<GpuCall>();
  for (const int32_t device : devices) {
    gpu->start.push_back(cuda()->record(callers_stream(device, request.stream)));
  }
  gpu->is_on_nccl = uses_nccl_ && suits_nccl(request);
  if (gpu->is_on_nccl) gpu->place.emplace();
  request.gpu = std::move(gpu);
}

void GpuBackend::wait_for_callers_streams(WaitContext& waiter, const GpuCall& gpu) const {
  poll_under(waiter, WaitContext::kNobody, [&] { return have_passed(gpu.start); });
}

void GpuBackend::use_nccl(const std::function<void()>& body) const {
  try {
    body();
  } catch (const Error& error) {
    // NCCL cannot say which rank has gone.
    throw team_.health().await_cause(kTimeForGpuProcessToEnd).value_or(error);
  }
}

bool GpuBackend::nccl_is_ready() {
  bool is_ready = false;
  use_nccl([&] { is_ready = nccl_.is_ready(); });
  return is_ready;
}

void GpuBackend::wait_until_nccl_is_ready(WaitContext& waiter) {
  poll_under(waiter, WaitContext::kData, [&] { return nccl_is_ready(); });
}

std::optional<int32_t> GpuBackend::nccl_device() {
  const std::lock_guard lock(mutex_);
  return nccl_device_;
}

int32_t GpuBackend::connect(WaitContext& waiter, const Request& request) {
  const int32_t device = device_.value_or(request.any_tensor()->device_id);
  require_enough_gpus(team_, cuda()->uuid(device), waiter);
  const std::string id =
      team_.all_gather(team_.rank() == 0 ? cuda()->new_nccl_id() : "", waiter)[0];
  use_nccl([&] {
    nccl_.connect(id, static_cast<int32_t>(team_.rank()), static_cast<int32_t>(team_.size()),
                  device);
  });
  wait_until_nccl_is_ready(waiter);
  const std::lock_guard lock(mutex_);
  return nccl_device_.emplace(device);
}

void GpuBackend::issue(WaitContext& waiter, const Request& request) {
  GpuCall& gpu = *request.gpu;
  const std::optional<int32_t> connected = nccl_device();
  if (!connected) require_process_for_each_rank(team_, waiter);
  poll_under(waiter, WaitContext::kNobody, [&] { return gpu.place && gpu.place->is_first(); });
  const int32_t device = connected ? *connected : connect(waiter, request);
  gpu.streams = side_streams(gpu, nccl_stream, device);
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) keep_alive(gpu.held.emplace_back(tensor));
  }
  for (const Stream stream : gpu.streams) {
    for (const auto& event : gpu.start) event->precede(stream);
  }
  const auto issue_call = [&](const NcclCall& call) {
    use_nccl([&] { nccl_.issue(call, gpu.streams[0]); });
    wait_until_nccl_is_ready(waiter);
  };
  cuda()->on_streams(gpu.streams, [&] {
    queue_on_nccl({team_.rank(), team_.size(), device, issue_call}, request, gpu.held);
  });
  gpu.end = record_each(gpu.streams);
  note_nccl_kernel(gpu.end[0]);
  gpu.place.reset();
}

Events GpuBackend::issue_if_agreed(const Request& request) {
  if (!request.agreed || !request.gpu->is_on_nccl || !nccl_device()) return {};
  // This waits as a transfer does, since another collective may be running on the group.
  WaitContext waiter(team_, request.name(), request.timeout, WaitContext::kTransfer);
  try {
    issue(waiter, request);
    return request.gpu->end;
  } catch (...) {
    const Error error = team_.peer_table().fail(current_error().during(request.name()));
    settle(*request.gpu);
    throw Error(error);
  }
}

void GpuBackend::run(Transport& transport, Call& call, const Request& request) {
  GpuCall& gpu = *request.gpu;
  // Through the CPU, a call's timeout does not cover all its steps together.
  const auto watch = gpu.is_on_nccl ? watchdog_.watch(request.name(), request.timeout) : nullptr;
  if (gpu.end.empty()) wait_for_callers_streams(call.waiter, gpu);
  if (!gpu.is_on_nccl) {
    const CpuCopy copy(request, team_.rank());
    run_collective(transport, call, copy.request());
    return copy.write_back();
  }
  // NCCL does not compare the ranks' calls, but the barrier does.
  if (!request.agreed) transport.barrier(call);
  if (gpu.end.empty()) issue(call.waiter, request);
  poll_under(call.waiter, WaitContext::kData, [&] {
    const bool has_ended = have_passed(gpu.end);
    // A kernel also ends when it fails.
    return nccl_is_ready() && has_ended;
  });
  gpu.streams.clear();
  gpu.end.clear();
  gpu.held.clear();
  // Our kernel can end before the peers have what it sent, or on garbage from one that aborted.
  if (!request.agreed) transport.barrier(call);
}

void GpuBackend::settle(GpuCall& gpu) {
  gpu.place.reset();
  if (!gpu.is_on_nccl || !team_.health().failure()) return;
  const bool is_quiet = abort_nccl([&] {
    // If issuing failed, record the events only after the abort, when NCCL can queue no more work.
    if (gpu.end.empty()) gpu.end = record_each(gpu.streams);
    return have_passed(gpu.end);
  });
  gpu.end.clear();
  if (is_quiet) gpu.held.clear();
}

// The wait has a limit, since the abort may wait for a peer or for a kernel that is not ours.
bool GpuBackend::abort_nccl(const std::function<bool()>& is_quiet) {
  try {
    nccl_.abort();
    std::unique_lock lock(mutex_);
    abort_deadline_ = std::min(abort_deadline_, Clock::now() + kGpuAbortTimeout);
    const auto timeout = std::chrono::ceil<Millis>(abort_deadline_ - Clock::now());
    lock.unlock();
    return poll_until(timeout, [&] { return nccl_.is_idle() && is_quiet(); }, GpuBackoff());
  } catch (...) {
    // The driver has gone, as at exit, or the GPU has failed.
    return false;
  }
}

Work::LastStep GpuBackend::move_to_cpu(Request& request) {
  WaitContext waiter(team_, request.name(), request.timeout, WaitContext::kTransfer);
  wait_for_callers_streams(waiter, *request.gpu);
  const auto copy = std::make_shared<CpuCopy>(request, team_.rank());
  request = copy->request();
  if (request.op == Op::kSend) return nullptr;
  return [this, copy](const Work::Callback& end) {
    const auto end_once = std::make_shared<Work::Callback>(
        [end, once = std::make_shared<std::once_flag>()](const Error* error) {
          std::call_once(*once, end, error);
        });
    // Weak, since releasing the work may take Python's lock, which the watchdog must not wait for.
    const auto give_up = [weak = std::weak_ptr(end_once)](const Error& error) {
      if (const auto live = weak.lock()) (*live)(&error);
    };
    const Request& receive = copy->request();
    copier_.add(
        [copy, end_once, watch = watchdog_.watch(receive.name(), receive.timeout, give_up)] {
          const auto error = catch_error([&] { copy->write_back(); });
          (*end_once)(error ? &*error : nullptr);
        });
  };
}

void GpuBackend::on_trouble() {
  if (team_.health().failure() || team_.health().gone().any_lost()) nccl_.abort();
}

// Aborting loses nothing, as a barrier has followed each call.
void GpuBackend::close() {
  abort_nccl([&] { return copier_.idle(); });
  watchdog_.close();
}

}  // namespace ddpffi
