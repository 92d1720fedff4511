#include "gpu/backend.h"

#include "base/process.h"
#include "collective/runner.h"
#include "gpu/devices.h"
#include "gpu/nccl_steps.h"
#include "gpu/polling.h"

namespace ddpffi {
namespace {

constexpr Millis kPatienceWithNccl{2000};
// A killed process can close NCCL's sockets, then free its GPU, and only then close our links.
constexpr Millis kTimeForGpuProcessToEnd{5000};

// With kNobody, for something of this rank's own.
void poll_under(Watch& watch, Watch::Need need, const std::function<bool()>& is_done) {
  const Team& group = watch.group();
  const bool is_own = need == Watch::kNobody || group.size() == 1;
  poll_until(is_done, [&] {
    watch.check(group, is_own ? Watch::kNobody : need, [&] {
      if (is_done()) return Ranks();
      return is_own ? Ranks{group.rank()} : group.others();
    });
  });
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

// A request's tensors, copied to the host.
class HostCopy {
 public:
  HostCopy(const Request& original, int64_t rank, std::vector<Stream> streams)
      : request_(original), streams_(std::move(streams)) {
    const bool outputs_are_read = original.inputs.empty() && original.reduces();
    cuda()->on_streams(streams_, [&] {
      for (Tensor& input : request_.inputs) input = cuda()->to_host(input, true);
      for (size_t index = 0; Tensor& output : request_.outputs) {
        const bool is_written = original.writes(index++, rank);
        Tensor copy = cuda()->to_host(output, !is_written || outputs_are_read);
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
    poll_until([end = record_each(streams_)] { return have_passed(end); });
  }

 private:
  Request request_;
  std::vector<Stream> streams_;
  // Each output that is written, and its copy.
  std::vector<std::pair<Tensor, Tensor>> written_;
};

}  // namespace

// A kernel that would not end may still touch this memory, so nothing else may get it.
GpuCall::~GpuCall() {
  [[maybe_unused]] static std::atomic<void*> leaked;
  if (!held.empty()) leaked = new (std::nothrow) std::vector(std::move(held));
}

std::vector<int32_t> GpuBackend::devices_of(const Request& request) const {
  if (request.awaits_gpus && uses_nccl_) {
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

std::vector<Stream> GpuBackend::side_streams(const GpuCall& gpu, std::optional<int32_t> first) {
  std::vector<Stream> streams;
  const std::lock_guard lock(mutex_);
  const auto add = [&](int32_t device) {
    if (!streams_.contains(device)) streams_.emplace(device, cuda()->side_stream(device));
    streams.push_back(streams_.at(device));
  };
  if (first) add(*first);
  for (const auto& event : gpu.start) {
    if (event->device != first) add(event->device);
  }
  return streams;
}

void GpuBackend::wait_for_callers_streams(Watch& watch, const GpuCall& gpu) const {
  poll_under(watch, Watch::kNobody, [&] { return have_passed(gpu.start); });
}

Nccl& GpuBackend::nccl() const {
  if (!nccl_) throw team_.health().failure().value_or(Error(DDP_ERROR_CLOSED, "NCCL is closed"));
  return *nccl_;
}

void GpuBackend::use_nccl(const std::function<void(Nccl&)>& body) {
  std::unique_lock lock(mutex_);
  Nccl& connected = nccl();
  try {
    body(connected);
  } catch (const Error& error) {
    lock.unlock();
    // NCCL cannot say which rank has gone.
    throw team_.health().await_cause(kTimeForGpuProcessToEnd).value_or(error);
  }
}

bool GpuBackend::nccl_is_ready() {
  bool is_ready = false;
  use_nccl([&](Nccl& connected) { is_ready = connected.is_ready(); });
  return is_ready;
}

void GpuBackend::wait_until_nccl_is_ready(Watch& watch) {
  poll_under(watch, Watch::kData, [&] { return nccl_is_ready(); });
}

int32_t GpuBackend::connect(Watch& watch, const Request& request) {
  std::unique_lock lock(mutex_);
  if (nccl_device_) return *nccl_device_;
  lock.unlock();
  const int32_t device = device_.value_or(request.any_tensor()->device_id);
  require_enough_gpus(team_, cuda()->uuid(device), watch);
  const std::string id = team_.all_gather(team_.rank() == 0 ? cuda()->new_nccl_id() : "", watch)[0];
  lock.lock();
  nccl_ = cuda()->connect(id, static_cast<int32_t>(team_.rank()),
                          static_cast<int32_t>(team_.size()), device);
  lock.unlock();
  wait_until_nccl_is_ready(watch);
  lock.lock();
  return nccl_device_.emplace(device);
}

void GpuBackend::issue(Watch& watch, const Request& request) {
  GpuCall& gpu = *request.gpu;
  poll_under(watch, Watch::kNobody, [&] { return gpu.place && gpu.place->is_first(); });
  const int32_t device = connect(watch, request);
  gpu.streams = side_streams(gpu, device);
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) keep_alive(gpu.held.emplace_back(tensor));
  }
  for (const Stream stream : gpu.streams) {
    for (const auto& event : gpu.start) event->precede(stream);
  }
  const auto issue_call = [&](const NcclCall& call) {
    use_nccl([&](Nccl& connected) { connected.issue(call, gpu.streams[0]); });
    wait_until_nccl_is_ready(watch);
  };
  cuda()->on_streams(gpu.streams, [&] {
    queue_on_nccl({team_.rank(), team_.size(), device, issue_call}, request, gpu.held);
  });
  gpu.end = record_each(gpu.streams);
  gpu.place.reset();
}

Events GpuBackend::issue_if_agreed(const Request& request) {
  std::unique_lock lock(mutex_);
  if (!request.agreed || !request.gpu->is_on_nccl || !nccl_device_) return {};
  lock.unlock();
  // The group's turn may be another call's.
  Watch watch(team_, request.name(), request.timeout, Watch::kTransfer);
  try {
    issue(watch, request);
    return request.gpu->end;
  } catch (...) {
    const Error error = team_.roster().fail(current_error().during(request.name()));
    settle(*request.gpu);
    throw Error(error);
  }
}

void GpuBackend::run(Transport& transport, Call& call, const Request& request) {
  GpuCall& gpu = *request.gpu;
  if (gpu.end.empty()) wait_for_callers_streams(call.watch, gpu);
  if (!gpu.is_on_nccl) {
    const HostCopy copy(request, team_.rank(), side_streams(gpu));
    run_collective(transport, call, copy.request());
    return copy.write_back();
  }
  // NCCL compares no calls.
  if (!request.agreed) transport.barrier(call);
  if (gpu.end.empty()) issue(call.watch, request);
  poll_under(call.watch, Watch::kData, [&] {
    const bool has_ended = have_passed(gpu.end);
    // A kernel also ends when it fails.
    nccl_is_ready();
    return has_ended;
  });
  gpu.streams.clear();
  gpu.held.clear();
  // Our kernel can end before the peers have what it sent, or on garbage from one that aborted.
  if (!request.agreed) transport.barrier(call);
}

void GpuBackend::settle(GpuCall& gpu) {
  gpu.place.reset();
  if (!gpu.is_on_nccl || !team_.health().failure()) return;
  std::optional<Events> end;
  const bool is_quiet = abort_nccl([&] {
    // Only now has NCCL stopped queueing.
    if (!end) end = record_each(gpu.streams);
    return have_passed(*end);
  });
  if (is_quiet) gpu.held.clear();
}

// On a thread of its own, since it may have to wait for a kernel that is not ours to end.
bool GpuBackend::abort_nccl(const std::function<bool()>& is_quiet) {
  try {
    std::unique_lock lock(mutex_);
    if (nccl_) {
      *is_aborting_ = true;
      start_library_thread("ddpffi-abort", [nccl = nccl_.release(), is_aborting = is_aborting_] {
        delete nccl;
        *is_aborting = false;
      }).detach();
    }
    end_of_patience_ = std::min(end_of_patience_, Clock::now() + kPatienceWithNccl);
    const Clock::time_point end = end_of_patience_;
    lock.unlock();
    bool has_ended = false;
    poll_until([&] {
      has_ended = !*is_aborting_ && is_quiet();
      return has_ended || Clock::now() > end;
    });
    return has_ended;
  } catch (...) {
    // The driver has gone, as at exit, or the GPU has failed.
    return false;
  }
}

std::function<void()> GpuBackend::move_to_host(Request& request) {
  Watch watch(team_, request.name(), request.timeout, Watch::kTransfer);
  wait_for_callers_streams(watch, *request.gpu);
  const auto copy = std::make_shared<HostCopy>(request, team_.rank(), side_streams(*request.gpu));
  request = copy->request();
  return [copy] { copy->write_back(); };
}

// Aborting waits for no peer. It loses nothing, as a barrier has followed each call.
void GpuBackend::close() {
  abort_nccl([] { return true; });
}

}  // namespace ddpffi
