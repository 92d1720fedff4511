#include <cmath>

#include "abi/boundary.h"
#include "base/scope_exit.h"
#include "ddp/reducer.h"
#include "ddp/shard.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

std::shared_ptr<ModelTensor> read_model_tensor(const DdpTensor& descriptor) {
  if (descriptor.kind != DDP_TENSOR_MEMORY) {
    c10::TensorImpl* const impl = torch_tensor_of(descriptor);
    return torch_plugin().make_model_tensor(impl);
  }
  return std::make_shared<PlainModelTensor>(borrow_tensor(descriptor, Access::kWrite));
}

Reducer::NamedTensors read_named(const DdpNamedTensor* tensors, int64_t count, const char* role,
                                 bool may_forget) {
  const int32_t cache_flag = std::string_view(role) == "buffers" ? DDP_BUFFER_IS_CACHE : 0;
  Reducer::NamedTensors named;
  for (const DdpNamedTensor& each : list(tensors, count, role)) {
    DdpTensor descriptor = each.tensor;
    descriptor.flags &= ~cache_flag;
    require(descriptor.flags != DDP_TENSOR_READ_ONLY, "one of the ", role, " is read-only");
    named.push_back(
        {text(each.name, "a tensor's name"),
         may_forget && descriptor.data == nullptr ? nullptr : read_model_tensor(descriptor),
         (each.tensor.flags & cache_flag) != 0});
  }
  return named;
}

ReducerOptions check_reducer_options(const DdpReducerOptions& given) {
  require(given.bucket_cap_bytes >= 0, "the bucket cap is negative: ", given.bucket_cap_bytes);
  ReducerOptions options;
  if (given.bucket_cap_bytes > 0) options.bucket_cap_bytes = given.bucket_cap_bytes;
  options.broadcast_buffers = given.skip_buffer_broadcast == 0;
  options.broadcast_at_start = given.skip_init_broadcast == 0;
  options.meet_at_first_sync = given.meet_at_first_sync != 0;
  options.checks_for_replaced = given.skip_rebind_check == 0;
  options.gradient_as_bucket_view = given.gradient_as_bucket_view != 0;
  require(
      given.on_divergence >= DDP_DIVERGENCE_DEFAULT && given.on_divergence <= DDP_DIVERGENCE_IGNORE,
      "unknown choice for on_divergence: ", given.on_divergence);
  options.on_divergence = static_cast<DdpOnDivergence>(given.on_divergence);
  return options;
}

void call_hook(const RuntimeCallback<DdpCommHook>& hook,
               const std::shared_ptr<GradBucket>& bucket) {
  auto* handle = new_handle<DdpGradBucket>(bucket);
  const ScopeExit end_loan([&] { take(handle); });
  DdpWork* pending = nullptr;
  DdpError* error = hook(handle, &pending);
  const std::shared_ptr<Work> work = pending != nullptr ? take(pending) : nullptr;
  // The work may borrow the bucket's memory for longer than we wait.
  if (work) work->on_completion([bucket](const Error*) {});
  if (error != nullptr) throw Error(*take(error));
  if (work) work->wait();
}

}  // namespace

DdpError* DDP_New(DdpGroup* group, const DdpNamedTensor* parameters, int64_t parameter_count,
                  const DdpNamedTensor* buffers, int64_t buffer_count,
                  const DdpReducerOptions* options, DdpReducer** reducer) {
  return guard([&] {
    const auto found = lookup(group);
    const DdpReducerOptions given = found->or_refuse([&] { return read_options(options); });
    const auto read = [&] {
      required(reducer, "reducer");
      return std::tuple(read_named(parameters, parameter_count, "parameters", false),
                        read_named(buffers, buffer_count, "buffers", false),
                        check_reducer_options(given));
    };
    const auto [named_parameters, named_buffers, checked] =
        given.meet_at_first_sync != 0 ? read() : found->or_refuse(read);
    const auto created = Reducer::create(found, named_parameters, named_buffers, checked);
    const auto registered = std::make_shared<RuntimeCallback<DdpFailureCallback>>(
        given.on_failure, given.user_data, given.release);
    created->set_failure_callback([registered](const Error& error) {
      return *registered && (*registered)(LentError(&error).get()) != 0;
    });
    *reducer = new_handle<DdpReducer>(created);
  });
}

DdpError* DDP_Free(DdpReducer* reducer) {
  return guard([&] { take(reducer); });
}

DdpError* DDP_rebind(DdpReducer* reducer, const DdpNamedTensor* parameters, int64_t parameter_count,
                     const DdpNamedTensor* buffers, int64_t buffer_count) {
  return guard([&] {
    lookup(reducer)->rebind(read_named(parameters, parameter_count, "parameters", true),
                            read_named(buffers, buffer_count, "buffers", true));
  });
}

DdpError* DDP_set_sync_enabled(DdpReducer* reducer, int32_t enabled) {
  return guard([&] { lookup(reducer)->set_sync_enabled(enabled != 0); });
}

DdpError* DDP_set_weight(DdpReducer* reducer, double weight) {
  return guard([&] {
    const auto found = lookup(reducer);
    require(std::isfinite(weight) && weight >= 0, "a weight must be finite and 0 or more, but is ",
            weight);
    found->set_weight(weight);
  });
}

DdpError* DDP_sync(DdpReducer* reducer) {
  return guard([&] { lookup(reducer)->sync(); });
}

DdpError* DDP_join(DdpReducer* reducer, int32_t divide_by_active) {
  return guard([&] { lookup(reducer)->join(divide_by_active != 0); });
}

DdpError* DDP_join_step(DdpReducer* reducer, int32_t divide_by_active) {
  return guard([&] { lookup(reducer)->join_step(divide_by_active != 0); });
}

DdpError* DDP_last_to_join(DdpReducer* reducer, int64_t* rank) {
  return guard([&] { required(rank, "rank") = lookup(reducer)->last_to_join(); });
}

DdpError* DDP_update_buffers(DdpReducer* reducer) {
  return guard([&] { lookup(reducer)->update_buffers(); });
}

DdpError* DDP_set_group(DdpReducer* reducer, DdpGroup* group) {
  return guard([&] {
    const auto found = lookup(group);
    found->or_refuse([&] { return lookup(reducer); })->set_group(found);
  });
}

DdpError* DDP_gradient_count(DdpReducer* reducer, int64_t* count) {
  return guard([&] { required(count, "count") = lookup(reducer)->gradient_count(); });
}

DdpError* DDP_register_presync_hook(DdpReducer* reducer, DdpPresyncHook hook, void* user_data,
                                    DdpRelease release) {
  return guard([&] {
    const auto found = lookup(reducer);
    const auto registered =
        std::make_shared<RuntimeCallback<DdpPresyncHook>>(hook, user_data, release);
    if (hook == nullptr) return found->set_presync_hook(nullptr);
    found->set_presync_hook([registered] {
      if (DdpError* error = (*registered)()) throw Error(*take(error));
    });
  });
}

DdpError* DDP_set_gradient(DdpReducer* reducer, const char* name, const DdpTensor* gradient) {
  return guard([&] {
    const auto found = lookup(reducer);
    const DdpTensor& described = required(gradient, "gradient");
    require(described.kind == DDP_TENSOR_MEMORY, "the gradient must be plain memory");
    found->set_gradient(text(name, "name"), borrow_tensor(described, Access::kWrite));
  });
}

DdpError* DDP_mark_ready(DdpReducer* reducer, const char* name) {
  return guard([&] { lookup(reducer)->mark_ready(text(name, "name")); });
}

DdpError* DDP_has_gradient(DdpReducer* reducer, const char* name, int32_t* has_gradient) {
  return returning(has_gradient, "has_gradient",
                   [&] { return lookup(reducer)->has_gradient(text(name, "name")) ? 1 : 0; });
}

DdpError* DDP_register_builtin_comm_hook(DdpReducer* reducer, int32_t hook) {
  return guard([&] {
    const auto found = lookup(reducer);
    require(hook >= DDP_HOOK_ALLREDUCE && hook <= DDP_HOOK_INT4_COMPRESS, "unknown built-in hook ",
            hook);
    found->set_hook(static_cast<DdpBuiltinHook>(hook));
  });
}

DdpError* DDP_register_comm_hook(DdpReducer* reducer, DdpCommHook hook, void* user_data,
                                 DdpRelease release) {
  return guard([&] {
    const auto found = lookup(reducer);
    require(hook != nullptr, "hook is NULL");
    const auto registered =
        std::make_shared<RuntimeCallback<DdpCommHook>>(hook, user_data, release);
    found->set_hook(DDP_HOOK_ALLREDUCE,
                    [registered](const auto& bucket) { call_hook(*registered, bucket); });
  });
}

DdpError* GradBucket_index(DdpGradBucket* bucket, int64_t* index) {
  return guard([&] { required(index, "index") = lookup(bucket)->index(); });
}

DdpError* GradBucket_is_last(DdpGradBucket* bucket, int32_t* is_last) {
  return guard([&] { required(is_last, "is_last") = lookup(bucket)->is_last() ? 1 : 0; });
}

DdpError* GradBucket_buffer(DdpGradBucket* bucket, DdpTensorView* buffer) {
  return guard([&] { required(buffer, "buffer") = lookup(bucket)->buffer().view(); });
}

DdpError* GradBucket_set_buffer(DdpGradBucket* bucket, const DdpTensor* result) {
  return guard([&] {
    lookup(bucket)->set_buffer(borrow_tensor(required(result, "result"), Access::kRead));
  });
}

DdpError* GradBucket_parameter_count(DdpGradBucket* bucket, int64_t* count) {
  return guard([&] { required(count, "count") = lookup(bucket)->member_count(); });
}

DdpError* GradBucket_parameter(DdpGradBucket* bucket, int64_t index, const char** name,
                               DdpTensorView* parameter) {
  return guard([&] {
    const auto found = lookup(bucket);
    GradBucket::Member& member = found->member(index);
    const char*& name_result = required(name, "name");
    required(parameter, "parameter") = member.parameter.view();
    name_result = member.name.c_str();
  });
}

DdpError* GradBucket_gradient(DdpGradBucket* bucket, int64_t index, DdpTensorView* gradient) {
  return guard(
      [&] { required(gradient, "gradient") = lookup(bucket)->member(index).gradient.view(); });
}

DdpError* ddpffi_shard_length(int64_t sample_count, int64_t rank, int64_t size,
                              const DdpShardOptions* options, int64_t* length) {
  return guard([&] {
    required(length, "length") = Shard(sample_count, rank, size, read_options(options)).length();
  });
}

DdpError* ddpffi_shard_indices(int64_t sample_count, int64_t rank, int64_t size,
                               const DdpShardOptions* options, int64_t length, int64_t* indices) {
  return guard([&] {
    const Shard shard(sample_count, rank, size, read_options(options));
    require(length == shard.length(), "the shard's length is ", shard.length(), ", not ", length);
    require(indices != nullptr || length == 0, "indices is NULL");
    shard.fill({indices, static_cast<size_t>(length)});
    shard.announce_pass();
  });
}
