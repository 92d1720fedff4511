#include "ddp/comm_hook.h"

#include <c10/core/GradMode.h>

namespace ddpffi {

// Half types accumulate in float32, so unlike stock's hooks these need not divide first.
Averaging::Averaging(DdpBuiltinHook hook, at::Tensor flat, int64_t divisor)
    : flat_(std::move(flat)), sent_(flat_), divisor_(divisor) {
  if (hook != DDP_HOOK_ALLREDUCE && flat_.is_floating_point() && flat_.element_size() > 2) {
    sent_ = flat_.to(hook == DDP_HOOK_FP16_COMPRESS ? at::kHalf : at::kBFloat16);
  }
}

Request Averaging::request() const {
  Request request(Op::kAllReduce);
  request.outputs.push_back(borrow_tensor(sent_, Access::kWrite));
  request.reduce_op = DDP_AVG;
  request.divisor = divisor_;
  request.label = "DDP's averaging of gradients";
  return request;
}

void Averaging::run(Group& group) {
  Request blocking = request();
  blocking.agreed = true;
  group.run(blocking);
  decompress();
}

void Averaging::start(Group& group) { work_ = group.start(request()); }

void Averaging::wait() {
  work_->wait();
  decompress();
}

void Averaging::decompress() {
  if (!sent_.is_same(flat_)) flat_.copy_(sent_);
}

GradBucket::GradBucket(const Bucket& bucket, const at::Tensor& flat, int64_t index, bool is_last)
    : index_(index), is_last_(is_last), buffer_(&buffers_.emplace_back(flat.alias())) {
  for (size_t slot = 0; slot < bucket.slots().size(); ++slot) {
    const ModelTensor& parameter = *bucket.slots()[slot].parameter;
    members_.push_back(
        {parameter.name, OwnedTensor(parameter.tensor), OwnedTensor(bucket.view(flat, slot))});
  }
}

void GradBucket::set_buffer(const Tensor& result) {
  const at::Tensor& flat = buffers_.front().tensor();
  require(result.count == flat.numel() && !result.sparse, "a hook's result must be dense and have ",
          flat.numel(), " elements, as its bucket does, but is ", result.describe());
  require(result.impl != nullptr || (result.device_type == DDP_DEVICE_CUDA) == flat.is_cuda(),
          "a hook's result in plain memory must be on its bucket's device, but is ",
          result.describe());
  const c10::AutoGradMode no_grad(false);
  const at::Tensor values = as_aten(result).reshape({-1});
  const auto alike = std::ranges::find(buffers_, values.scalar_type(),
                                       [](auto& buffer) { return buffer.tensor().scalar_type(); });
  buffer_ = alike != buffers_.end()
                ? &*alike
                : &buffers_.emplace_back(flat.new_empty(flat.sizes(), values.scalar_type()));
  buffer_->tensor().copy_(values);
}

void GradBucket::settle() {
  if (buffer_ != &buffers_.front()) buffers_.front().tensor().copy_(buffer_->tensor());
}

GradBucket::Member& GradBucket::member(int64_t index) {
  require(index >= 0 && index < member_count(), "the bucket has ", member_count(),
          " parameters, so none has the index ", index);
  return members_[index];
}

}  // namespace ddpffi
