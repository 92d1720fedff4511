// All that the library asks of torch, and the loading of the plug-in that provides it.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/text.h"
#include "loader/gloo_engine.h"

namespace c10 {
struct TensorImpl;
}

namespace ddpffi {

enum class Access : uint8_t;
struct Call;
class Cuda;
class GradientListener;
class Group;
struct GroupOptions;
class ModelTensor;
class P2p;
struct Request;
class Store;
class Team;
struct Tensor;
class Transport;
class WaitContext;
class Work;

struct TorchPlugin {
  // The release that it was built for, such as "2.13.0".
  const char* torch_release;

  // `kind` is a DdpTensorKind.
  c10::TensorImpl* (*unwrap_tensor)(int32_t kind, void* pointer);
  Tensor (*borrow_tensor)(c10::TensorImpl* impl, Access access);
  // Takes a reference to the tensor and to its memory. This may take Python's lock.
  std::shared_ptr<void> (*reference_tensor)(c10::TensorImpl* impl);
  // Tells autograd that a call which it cannot differentiate writes to a torch tensor.
  void (*note_overwritten)(const Tensor& tensor);
  // Returns an at::Tensor that keeps the same memory alive.
  std::shared_ptr<void> (*share_tensor)(const Tensor& tensor);
  // Works as copy_values does. If `from` is null, it writes zeros.
  void (*copy_tensor)(const Tensor& to, const Tensor* from);
  // See ddpffi_alias_tensor.
  void (*alias_tensor)(c10::TensorImpl* target, c10::TensorImpl* source);
  // Every rank gathers all entries and adds them up in rank order, so all get the same bits.
  void (*all_reduce_sparse)(Transport& transport, Call& call, const Request& request);

  std::shared_ptr<ModelTensor> (*make_model_tensor)(c10::TensorImpl* impl);
  // While the result lasts, a backward on this thread that reaches no listener still finishes this
  // one if it has a replaced parameter. See also GradientListener::must_hear_of_early_failure.
  std::shared_ptr<void> (*check_every_backward)(const std::weak_ptr<GradientListener>& listener);
  // Whether this thread is in a backward that retains its graph.
  bool (*backward_keeps_graph)();
  // Hashes what decides how torch rounds on the CPU: its vector instructions and its thread count.
  uint64_t (*arithmetic_hash)();
  // Runs `body` with autograd recording nothing, and outside inference mode.
  void (*run_without_autograd)(const std::function<void()>& body);
  // The event lasts until the result is destroyed. The result is null if no profiler is recording.
  std::shared_ptr<void> (*start_profiler_event)(const char* name,
                                                std::initializer_list<int64_t> inputs);

  // Whether a dispatch mode, a tensor subclass or the profiler must see the call. Every call asks,
  // so this allocates nothing and counts no references.
  bool (*needs_dispatch)(const Request& request);
  // These work as Group::run and Group::start do, but through torch's dispatcher.
  int64_t (*run_dispatched)(const std::shared_ptr<Group>& group, Request& request);
  std::shared_ptr<Work> (*start_dispatched)(const std::shared_ptr<Group>& group, Request& request);
  // See ddpffi_attach_torch_subgroup, PG_attach_to_torch and Store_NewFromTorch.
  void (*attach_backend)(const std::string& group_name, const Ranks& global_ranks,
                         const GroupOptions& options);
  void (*attach_group)(const std::string& group_name, const std::shared_ptr<Group>& ours);
  std::shared_ptr<Store> (*store_of_group)(const std::string& group_name);

  GlooEngine gloo;

  // For join_stock: a transport that sends exactly what a stock torch.distributed rank would.
  std::unique_ptr<Transport> (*make_c10d_transport)(const Team& team, WaitContext& waiter,
                                                    const Store& store);
  // `transport` must have come from make_c10d_transport.
  std::unique_ptr<P2p> (*make_c10d_p2p)(Transport& transport);
  // Refuses a valid request that stock ranks have no counterpart to.
  void (*require_c10d_support)(const Request& request);
};

// See ddpffi_set_plugin_locator. It returns the plug-in's path, or "" for the library's own folder.
void set_plugin_locator(std::function<std::string(const char* name)> locate);

// Null until the plug-in has been loaded, and unchanged after that. Only a CUDA build sets the
// second.
extern std::atomic<const TorchPlugin*> loaded_torch_plugin;
extern std::atomic<Cuda*> provided_cuda;

// The rest may call the runtime's locator, which can take a minute, so hold no lock.

// Loads the plug-in if need be. Returns null if there is none, and throws if it is unusable.
const TorchPlugin* find_torch_plugin();
// Loads the plug-in only if the process has loaded libtorch, so that torch's profiler and streams
// are heeded even before the first torch tensor is passed.
void load_plugin_if_torch_is_loaded();
// Throws, naming `user`, if there is no plug-in.
const TorchPlugin& load_torch_plugin(const char* user);

inline const TorchPlugin& torch_plugin(const char* user = "this call") {
  const TorchPlugin* loaded = loaded_torch_plugin;
  return loaded != nullptr ? *loaded : load_torch_plugin(user);
}

}  // namespace ddpffi
