// The functions of the plug-in's table. loader/torch_plugin.h says what each does.
#pragma once

#include "loader/torch_plugin.h"

namespace ddpffi {

c10::TensorImpl* unwrap_tensor(int32_t kind, void* pointer);
Tensor borrow_tensor(c10::TensorImpl* impl, Access access);
std::shared_ptr<void> reference_tensor(c10::TensorImpl* impl);
void note_overwritten(const Tensor& tensor);
std::shared_ptr<void> share_tensor(const Tensor& tensor);
void copy_tensor(const Tensor& to, const Tensor* from);
void alias_tensor(c10::TensorImpl* target, c10::TensorImpl* source);
void all_reduce_sparse(Transport& transport, Call& call, const Request& request);

std::shared_ptr<ModelTensor> make_model_tensor(c10::TensorImpl* impl);
std::shared_ptr<void> check_every_backward(const std::weak_ptr<GradientListener>& listener);
bool backward_keeps_graph();
uint64_t arithmetic_hash();
void run_without_autograd(const std::function<void()>& body);
std::shared_ptr<void> start_profiler_event(const char* name, std::initializer_list<int64_t> inputs);

bool needs_dispatch(const Request& request);
int64_t run_dispatched(const std::shared_ptr<Group>& group, Request& request);
std::shared_ptr<Work> start_dispatched(const std::shared_ptr<Group>& group, Request& request);
void attach_backend(const std::string& group_name, const Ranks& global_ranks,
                    const GroupOptions& options);
void attach_group(const std::string& group_name, const std::shared_ptr<Group>& ours);
std::shared_ptr<Store> store_of_group(const std::string& group_name);

std::unique_ptr<GlooContext> connect_gloo(const GlooSetup& setup);
std::unique_ptr<Transport> make_c10d_transport(const Team& team, WaitContext& waiter,
                                               const Store& store);
std::unique_ptr<P2p> make_c10d_p2p(Transport& transport);
void require_c10d_support(const Request& request);

// Defined only in a CUDA build.
void provide_cuda();

}  // namespace ddpffi
