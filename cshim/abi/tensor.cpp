#include "abi/boundary.h"
#include "group/group.h"
#include "tensor/owned.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* PG_empty(DdpGroup* group, int32_t dtype, const int64_t* shape, int32_t ndim,
                   DdpOwnedTensor** tensor) {
  return guard([&] {
    const auto found = lookup(group);
    Tensor wanted = found->or_refuse([&] {
      required(tensor, "tensor");
      Tensor form = plain_tensor(nullptr, dtype, list(shape, ndim, "shape"));
      load_plugin_if_torch_is_loaded();
      // Refuses a dtype that torch lacks, while the peers can still be told.
      const OwnedTensor trial(form);
      return form;
    });
    const auto shared =
        found->allocate_shared(concat("empty(", wanted.describe(), ')'), wanted.size_in_bytes());
    wanted.data = shared.get();
    wanted.owner = shared;
    *tensor = new_handle<DdpOwnedTensor>(
        std::make_shared<OwnedTensor>(shared ? wanted : empty_like(wanted)));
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
    c10::TensorImpl* const impl = torch_tensor_of(*target);
    torch_plugin().alias_tensor(impl, torch_tensor_of(required(source, "source")));
  });
}
