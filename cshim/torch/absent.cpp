// Stands in for this whole folder, but for cuda_absent.cpp, in a build without torch.
#include "collective/sparse.h"
#include "ddp/host.h"
#include "group/stock.h"
#include "tensor/owned.h"
#include "torch/attach.h"
#include "torch/compat/torch_release.h"
#include "torch/dispatch.h"
#include "transport/network/gloo.h"

namespace ddpffi {
namespace {

[[noreturn]] void refuse_without_torch(const char* user) {
  fail(DDP_ERROR_UNSUPPORTED, user,
       " needs torch, but this libddpffi was built without it (-Dtorch=disabled)");
}

[[noreturn]] void refuse_tensor() { refuse_without_torch("a torch tensor"); }
[[noreturn]] void refuse_stock() { refuse_without_torch("joining stock ranks"); }

}  // namespace

const char* built_torch_release() { return "none"; }
const char* built_backends() { return "shm"; }
void require_matching_torch() {}

c10::TensorImpl* unwrap_torch_tensor(int32_t, void*) { refuse_tensor(); }
Tensor borrow_tensor(c10::TensorImpl*, Access) { refuse_tensor(); }
void keep_alive(Tensor&) {}
void note_overwritten(const Tensor&) {}
std::shared_ptr<void> share_with_torch(const Tensor&) { return nullptr; }
void copy_with_torch(const Tensor&, const Tensor*) {
  refuse_without_torch("converting these values");
}
void alias_tensor(c10::TensorImpl*, c10::TensorImpl*) { refuse_tensor(); }
void all_reduce_sparse(Transport&, Call&, const Request&) { refuse_tensor(); }

std::shared_ptr<ModelTensor> torch_model_tensor(c10::TensorImpl*) { refuse_tensor(); }
std::shared_ptr<void> check_every_backward(const std::weak_ptr<GradientListener>&) {
  return nullptr;
}
bool backward_keeps_graph() { return false; }
uint64_t torch_arithmetic_hash() { return 0; }
void without_autograd(const std::function<void()>& body) { body(); }
std::shared_ptr<void> record_event(const char*, std::initializer_list<int64_t>) { return nullptr; }

bool is_watched(const Request&) { return false; }
int64_t run_watched(const std::shared_ptr<Group>&, Request&) { refuse_tensor(); }
std::shared_ptr<Work> start_watched(const std::shared_ptr<Group>&, Request&) { refuse_tensor(); }
void attach_backend(const std::string&, const Ranks&, const GroupOptions&) {
  refuse_without_torch("a backend for torch.distributed");
}
void attach_group(const std::string&, const std::shared_ptr<Group>&) {
  refuse_without_torch("a backend for torch.distributed");
}
std::shared_ptr<Store> store_of_torch_group(const std::string&) {
  refuse_without_torch("a store of torch.distributed's");
}

void require_gloo(const char* user) { refuse_without_torch(user); }
std::unique_ptr<Gloo> Gloo::connect(const Team&, Watch&) {
  refuse_without_torch("Gloo, which links ranks that share no memory,");
}
std::unique_ptr<Transport> join_stock_ranks(const Team&, Watch&, const Store&) { refuse_stock(); }
std::unique_ptr<Mailbox> make_stock_mailbox(Transport&) { refuse_stock(); }
void require_stock_support(const Request&) { refuse_stock(); }

}  // namespace ddpffi
