#include "plugins/torch/cuda/nccl.h"

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include "base/error.h"
#include "base/scope_exit.h"
#include "plugins/torch/cuda/loaded.h"
#include "tensor/owned.h"

namespace ddpffi {
namespace {

void check_nccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail(result == ncclRemoteError ? DDP_ERROR_PEER_LOST : DDP_ERROR_SYSTEM,
       "NCCL failed: ", LOADED(ncclGetErrorString)(result), ": ",
       LOADED(ncclGetLastError)(nullptr));
}

ncclDataType_t nccl_type(Dtype dtype) {
  switch (dtype) {
    case DDP_INT8:
      return ncclInt8;
    case DDP_UINT8:
      return ncclUint8;
    case DDP_INT32:
      return ncclInt32;
    case DDP_INT64:
      return ncclInt64;
    case DDP_FLOAT16:
      return ncclFloat16;
    case DDP_BFLOAT16:
      return ncclBfloat16;
    case DDP_FLOAT32:
      return ncclFloat32;
    case DDP_FLOAT64:
      return ncclFloat64;
    default:
      fail(DDP_ERROR_INTERNAL, "NCCL has no ", dtype_name(dtype));
  }
}

ncclRedOp_t nccl_op(DdpReduceOp op) {
  switch (op) {
    case DDP_PRODUCT:
      return ncclProd;
    case DDP_MIN:
      return ncclMin;
    case DDP_MAX:
      return ncclMax;
    default:
      return ncclSum;
  }
}

void require_nccl() {
  if (torch_has_nccl()) return;
  fail(DDP_ERROR_UNSUPPORTED, "this torch has no NCCL that others can call: use the gloo backend");
}

class Communicator final : public Nccl {
 public:
  Communicator(const std::string& id, int32_t rank, int32_t size, int32_t device)
      : device_(static_cast<c10::DeviceIndex>(device)) {
    ncclUniqueId unique{};
    id.copy(unique.internal, sizeof unique.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const c10::DeviceGuard guard({c10::kCUDA, device_});
    check_nccl(LOADED(ncclCommInitRankConfig)(&handle_, size, unique, rank, &config));
  }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() override {
    // Else a new thread would make a context on GPU 0.
    if (c10::cuda::SetDevice(device_) == cudaSuccess) LOADED(ncclCommAbort)(handle_);
  }

  bool is_ready() override {
    ncclResult_t state = ncclSuccess;
    check_nccl(LOADED(ncclCommGetAsyncError)(handle_, &state));
    check_nccl(state);
    return state == ncclSuccess;
  }

  void issue(const NcclCall& call, Stream stream) override {
    const c10::DeviceGuard guard({c10::kCUDA, device_});
    cudaStream_t handle = c10::cuda::CUDAStream::unpack3(stream.id, device_, c10::kCUDA);
    if (call.op != DDP_PREMUL_SUM) return check_nccl(issue(call, nccl_op(call.op), handle));
    const Tensor factor = scalar_of(call.factor, call.dtype);
    ncclRedOp_t op = ncclSum;
    check_nccl(LOADED(ncclRedOpCreatePreMulSum)(&op, factor.data, nccl_type(call.dtype),
                                                ncclScalarHostImmediate, handle_));
    // A call copies its operator before it returns.
    const ScopeExit destroyed([&] { LOADED(ncclRedOpDestroy)(op, handle_); });
    check_nccl(issue(call, op, handle));
  }

 private:
  ncclResult_t issue(const NcclCall& call, ncclRedOp_t op, cudaStream_t stream) const {
    const ncclDataType_t type = nccl_type(call.dtype);
    switch (call.kind) {
      case NcclCall::kAllReduce:
        return LOADED(ncclAllReduce)(call.input, call.output, call.count, type, op, handle_,
                                     stream);
      case NcclCall::kReduce:
        return LOADED(ncclReduce)(call.input, call.output, call.count, type, op, call.root, handle_,
                                  stream);
      case NcclCall::kBroadcast:
        return LOADED(ncclBroadcast)(call.input, call.output, call.count, type, call.root, handle_,
                                     stream);
      case NcclCall::kAllGather:
        return LOADED(ncclAllGather)(call.input, call.output, call.count, type, handle_, stream);
      case NcclCall::kReduceScatter:
        return LOADED(ncclReduceScatter)(call.input, call.output, call.count, type, op, handle_,
                                         stream);
      case NcclCall::kExchange:
        break;
    }
    // The end of a group gives the error of any call in it.
    check_nccl(LOADED(ncclGroupStart)());
    const std::byte* input = call.input;
    std::byte* output = call.output;
    for (int peer = 0; peer < std::ssize(call.sent); ++peer) {
      if (call.sent[peer] > 0)
        LOADED(ncclSend)(input, call.sent[peer], type, peer, handle_, stream);
      if (call.received[peer] > 0)
        LOADED(ncclRecv)(output, call.received[peer], type, peer, handle_, stream);
      input += call.sent[peer];
      output += call.received[peer];
    }
    return LOADED(ncclGroupEnd)();
  }

  const c10::DeviceIndex device_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace

bool torch_has_nccl() { return LOADED(ncclCommInitRankConfig) != nullptr; }

std::string make_nccl_id() {
  require_nccl();
  ncclUniqueId id{};
  check_nccl(LOADED(ncclGetUniqueId)(&id));
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<Nccl> connect_nccl(const std::string& id, int32_t rank, int32_t size,
                                   int32_t device) {
  require_nccl();
  return std::make_unique<Communicator>(id, rank, size, device);
}

}  // namespace ddpffi
