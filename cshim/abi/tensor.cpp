#include "abi/refusal.h"
#include "torch/aten.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* PG_empty(DdpGroup* group, int32_t dtype, const int64_t* shape, int32_t ndim,
                   DdpOwnedTensor** tensor) {
  return guard([&] {
    const auto found = lookup(group);
    const Tensor wanted = or_refuse(*found, [&] {
      required(tensor, "tensor");
      return describe_empty(dtype, list(shape, ndim, "shape"));
    });
    *tensor = new_handle<DdpOwnedTensor>(std::make_shared<OwnedTensor>(empty_like(*found, wanted)));
  });
}

DdpError* OwnedTensor_view(const DdpOwnedTensor* tensor, DdpTensorView* view) {
  return guard([&] { required(view, "view") = lookup(tensor)->view(); });
}

DdpError* OwnedTensor_Free(DdpOwnedTensor* tensor) {
  return guard([&] { take(tensor); });
}

DdpError* ddpffi_alias_tensor(const DdpTensor* target, const DdpTensor* source) {
  return guard([&] {
    require(required(target, "target").flags != DDP_TENSOR_READ_ONLY, "the target is read-only");
    alias_tensor(aten_tensor(torch_tensor_of(*target)),
                 aten_tensor(torch_tensor_of(required(source, "source"))));
  });
}
