// CUDA through torch, whose streams and allocator the runtime's tensors use.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "base/error.h"
#include "plugins/torch/cuda/c10d_calls.h"
#include "plugins/torch/cuda/loaded.h"
#include "plugins/torch/cuda/nccl.h"
#include "plugins/torch/tensor/aten.h"
#include "plugins/torch/tensor/dtype.h"
#include "tensor/owned.h"

namespace ddpffi {
namespace {

// Writes go past autograd, as those to CPU memory do: a parameter may be written, and a tensor that
// was saved for backward stays valid.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

c10::DeviceIndex index_of(int32_t device) { return static_cast<c10::DeviceIndex>(device); }

c10::Device gpu(int32_t device) { return {c10::kCUDA, index_of(device)}; }

c10::Stream torch_stream(Stream stream) {
  return c10::Stream::unpack3(stream.id, index_of(stream.device), c10::kCUDA);
}

// Each use sets the device first, or else on a new thread torch would make a context on GPU 0.
class TorchEvent final : public Event {
 public:
  explicit TorchEvent(Stream stream) : Event(stream.device) {
    const c10::DeviceGuard guard(gpu(device));
    event_->record(torch_stream(stream));
  }
  TorchEvent(const TorchEvent&) = delete;
  TorchEvent& operator=(const TorchEvent&) = delete;
  ~TorchEvent() override {
    c10::DeviceIndex before = 0;
    const bool has_driver = c10::cuda::GetDevice(&before) == cudaSuccess &&
                            c10::cuda::SetDevice(index_of(device)) == cudaSuccess;
    event_.reset();
    if (has_driver) static_cast<void>(c10::cuda::MaybeSetDevice(before));
  }

  bool has_passed() const override {
    const c10::DeviceGuard guard(gpu(device));
    return event_->query();
  }
  void precede(Stream stream) const override {
    const c10::DeviceGuard guard(gpu(stream.device));
    event_->block(torch_stream(stream));
  }

 private:
  std::unique_ptr<c10::Event> event_ = std::make_unique<c10::Event>(c10::kCUDA);
};

class TorchCuda final : public Cuda {
 public:
  int32_t device_count() override { return static_cast<uint8_t>(c10::cuda::device_count()); }

  void start() override {
    if (device_count() == 0) c10::cuda::device_count_ensure_non_zero();
    // A runtime that does not use torch itself has not started torch's allocator.
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  std::vector<int32_t> devices_in_use() override {
    std::vector<int32_t> devices;
    if (!c10::cuda::CUDACachingAllocator::get()->initialized()) return devices;
    try {
      for (int32_t device = 0; device < device_count(); ++device) {
        if (c10::cuda::hasPrimaryContext(index_of(device))) devices.push_back(device);
      }
    } catch (const c10::Error&) {
      // The driver refuses a child that was forked after its parent had used CUDA.
      return {};
    }
    return devices;
  }

  std::string uuid(int32_t device) override {
    const auto& bytes = at::cuda::getDeviceProperties(index_of(device))->uuid.bytes;
    static_assert(sizeof bytes == kUuidSize);
    return {std::begin(bytes), std::end(bytes)};
  }

  int32_t current_device() override { return static_cast<uint8_t>(c10::cuda::current_device()); }
  void set_device(int32_t device) override { c10::cuda::set_device(index_of(device)); }
  void empty_cache() override { c10::cuda::CUDACachingAllocator::emptyCache(); }

  Stream current_stream(int32_t device) override {
    return {device, c10::cuda::getCurrentCUDAStream(index_of(device)).id()};
  }

  Stream stream_of(int32_t device, void* handle) override {
    if (handle == nullptr) return {device, c10::cuda::getDefaultCUDAStream(index_of(device)).id()};
    auto* stream = static_cast<cudaStream_t>(handle);
    return {device, c10::cuda::getStreamFromExternal(stream, index_of(device)).id()};
  }

  // Torch's pool gives the same 32 streams out again and again, to the program too.
  Stream side_stream(int32_t device) override {
    constexpr int kHighPriority = -1;
    auto* const create = LOADED(cudaStreamCreateWithPriority);
    if (create == nullptr)
      fail(DDP_ERROR_UNSUPPORTED, "this torch links CUDA's runtime statically");
    const c10::DeviceGuard guard(gpu(device));
    cudaStream_t stream = nullptr;
    C10_CUDA_CHECK(create(&stream, cudaStreamNonBlocking, kHighPriority));
    return stream_of(device, stream);
  }

  void on_streams(std::span<const Stream> streams, const std::function<void()>& body) override {
    std::vector<c10::Stream> current;
    std::ranges::transform(streams, std::back_inserter(current), torch_stream);
    const c10::DeviceGuard device(current[0].device());
    const c10::MultiStreamGuard guard(current);
    body();
  }

  std::shared_ptr<const Event> record(Stream stream) override {
    return std::make_shared<TorchEvent>(stream);
  }

  // Torch's own function for this is inline, and would need the plug-in to link CUDA's runtime.
  bool may_be_capturing(int32_t device) override {
    auto* const query = LOADED(cudaStreamIsCapturing);
    const c10::DeviceGuard guard(gpu(device));
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return query == nullptr || query(c10::cuda::getCurrentCUDAStream(), &status) != cudaSuccess ||
           status != cudaStreamCaptureStatusNone;
  }

  void check(const Tensor& tensor) override { as_aten(tensor); }

  Tensor empty_like(const Tensor& form) override {
    const auto options = at::TensorOptions(scalar_type_of(form.dtype)).device(gpu(form.device_id));
    return hold_tensor(at::empty(form.shape, options));
  }

  Tensor to_cpu(const Tensor& tensor, bool with_values) override {
    const BelowAutograd guard;
    const at::Tensor source = as_aten(tensor);
    const at::TensorOptions on_cpu = source.options().device(at::kCPU);
    return hold_tensor(with_values ? source.to(on_cpu, /*non_blocking=*/false, /*copy=*/true)
                                   : at::empty(source.sizes(), on_cpu));
  }

  void copy(const Tensor& to, const Tensor* from) override {
    const BelowAutograd guard;
    if (from != nullptr && std::ranges::equal(to.shape, from->shape)) {
      as_aten(to).copy_(as_aten(*from));
    } else {
      copy_tensor(to, from);
    }
  }

  void copy_batch(std::span<const std::pair<Tensor, Tensor>> pairs) override {
    const BelowAutograd guard;
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> sources;
    for (const auto& [to, from] : pairs) {
      // The kernel itself counts a change of each target, unless that has its own counter.
      targets.push_back(to.impl != nullptr ? as_aten(to).variable_data() : as_aten(to));
      sources.push_back(as_aten(from));
    }
    at::_foreach_copy_(targets, sources);
  }

  void scale(const Tensor& dense, double factor) override {
    const BelowAutograd guard;
    as_aten(dense).mul_(factor);
  }

  void record_stream(const Tensor& tensor) override {
    if (tensor.impl == nullptr) return;
    c10::cuda::CUDACachingAllocator::recordStream(
        tensor.impl->storage().data_ptr(),
        c10::cuda::getCurrentCUDAStream(index_of(tensor.device_id)));
  }

  bool has_nccl() override { return torch_has_nccl(); }
  std::string new_nccl_id() override { return make_nccl_id(); }
  std::unique_ptr<Nccl> connect(const std::string& id, int32_t rank, int32_t size,
                                int32_t device) override {
    return connect_nccl(id, rank, size, device);
  }
  void route_c10d_calls(Issuer issuer) override {
    ddpffi::route_c10d_calls(c10::kCUDA, "nccl", issuer);
  }
};

}  // namespace

void provide_cuda() {
  // Never destroyed, because groups close at exit.
  static auto* const instance = new TorchCuda();
  provided_cuda = instance;
}

}  // namespace ddpffi
