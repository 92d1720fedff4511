// All that the library asks of CUDA and NCCL. The torch plug-in or the tests' stand-in provides it.
#pragma once

#include <functional>
#include <vector>

#include "tensor/tensor.h"

namespace ddpffi {

struct Stream {
  int32_t device;
  int64_t id;

  bool operator==(const Stream&) const = default;
};

// Marks the work that a stream had queued when the event was recorded.
class Event {
 public:
  explicit Event(int32_t device) : device(device) {}
  virtual ~Event() = default;

  virtual bool has_passed() const = 0;
  // What is queued on `stream` from now on comes after this.
  virtual void precede(Stream stream) const = 0;

  const int32_t device;
};

using Events = std::vector<std::shared_ptr<const Event>>;

// One call of NCCL's, on dense memory of the communicator's GPU.
struct NcclCall {
  enum Kind : uint8_t { kAllReduce, kReduce, kBroadcast, kAllGather, kReduceScatter, kExchange };

  Kind kind;
  const std::byte* input;
  std::byte* output;
  // A number of elements. If each rank has a part, this counts one part.
  size_t count = 0;
  Dtype dtype = DDP_UINT8;
  // Never DDP_AVG.
  DdpReduceOp op = DDP_SUM;
  int32_t root = 0;
  // This rank's, for DDP_PREMUL_SUM. It is rounded to `dtype`.
  double factor = 1;
  // For an exchange, the bytes of each rank's part.
  std::vector<size_t> sent{};
  std::vector<size_t> received{};
};

// A communicator in NCCL's non-blocking mode, for one thread at a time. Destroying it aborts it:
// its kernels end, but that may wait for those of other communicators.
class Nccl {
 public:
  virtual ~Nccl() = default;

  // Whether it has connected, and has put the last call on its stream. Throws if NCCL has failed.
  virtual bool is_ready() = 0;
  // May be called only when is_ready().
  virtual void issue(const NcclCall& call, Stream stream) = 0;
};

class Cuda {
 public:
  static constexpr size_t kUuidSize = 16;

  virtual ~Cuda() = default;

  // 0 without a driver.
  virtual int32_t device_count() = 0;
  // Must precede all the methods below but devices_in_use(). Throws if there is no GPU.
  virtual void start() = 0;
  // Starts nothing, so that a job on the CPU never touches a GPU.
  virtual std::vector<int32_t> devices_in_use() = 0;
  // The same in every process, whatever its CUDA_VISIBLE_DEVICES.
  virtual std::string uuid(int32_t device) = 0;
  virtual int32_t current_device() = 0;
  virtual void set_device(int32_t device) = 0;
  virtual void empty_cache() = 0;

  virtual Stream current_stream(int32_t device) = 0;
  // From a cudaStream_t. Null is the legacy default stream.
  virtual Stream stream_of(int32_t device, void* handle) = 0;
  // A new stream that nobody else uses. It lasts as long as the process.
  virtual Stream side_stream(int32_t device) = 0;
  // Runs `body` with these as the current streams of their GPUs.
  virtual void on_streams(std::span<const Stream> streams, const std::function<void()>& body) = 0;
  virtual std::shared_ptr<const Event> record(Stream stream) = 0;
  // False only if the current stream is known not to be capturing a CUDA graph.
  virtual bool may_be_capturing(int32_t device) = 0;

  // Throws if the methods below cannot take this plain memory.
  virtual void check(const Tensor& tensor) = 0;
  // These work on the current streams, and wait for them only if they touch CPU memory.
  virtual Tensor empty_like(const Tensor& form) = 0;
  virtual Tensor to_cpu(const Tensor& tensor, bool with_values) = 0;
  // As copy_values, and also from the result of to_cpu. With no `from`, it writes zeros.
  virtual void copy(const Tensor& to, const Tensor* from) = 0;
  // Copies each pair's second tensor to its first, with as few kernels as possible. All are dense
  // and on one GPU. The first ones share a dtype, as do the second, and a pair has one shape.
  virtual void copy_batch(std::span<const std::pair<Tensor, Tensor>> pairs) = 0;
  virtual void scale(const Tensor& dense, double factor) = 0;
  // Freed memory is reused at once on the stream that allocated it. After this call, the reuse also
  // waits for the current stream. It does nothing for plain memory.
  virtual void record_stream(const Tensor& tensor) = 0;

  virtual bool has_nccl() = 0;
  // One rank makes the id, and all ranks pass it to connect().
  virtual std::string new_nccl_id() = 0;
  virtual std::unique_ptr<Nccl> connect(const std::string& id, int32_t rank, int32_t size,
                                        int32_t device) = 0;
  // From now on, each NCCL call that stock torch.distributed makes is handed to `issuer`.
  using Issuer = void (*)(const std::function<void()>& call);
  virtual void route_c10d_calls(Issuer issuer) = 0;
};

// Null until a CUDA build of the torch plug-in has been loaded, which sets it.
inline Cuda* cuda() { return provided_cuda; }

}  // namespace ddpffi
