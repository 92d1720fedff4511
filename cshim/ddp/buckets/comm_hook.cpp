#include "ddp/buckets/comm_hook.h"

namespace ddpffi {
namespace {

Tensor empty_of_dtype(Tensor form, Dtype dtype) {
  form.dtype = dtype;
  return empty_like(form);
}

bool is_on_nccl(const Group& group, const Bucket& bucket) {
  return bucket.gpu() && group.options().uses_nccl();
}

bool quantizes(DdpBuiltinHook hook, const Group& group, const Bucket& bucket) {
  return quantized_bits(hook) > 0 && !is_complex(bucket.dtype()) && group.team().hosts().size() > 1;
}

Dtype sent_dtype(DdpBuiltinHook hook, const Group& group, const Bucket& bucket) {
  const Dtype dtype = bucket.dtype();
  if (quantizes(hook, group, bucket)) return DDP_FLOAT32;
  const bool is_wide = dtype == DDP_FLOAT32 || dtype == DDP_FLOAT64;
  if (hook == DDP_HOOK_FP16_COMPRESS) return is_wide ? DDP_FLOAT16 : dtype;
  if (hook == DDP_HOOK_BF16_COMPRESS && is_wide) return DDP_BFLOAT16;
  // NCCL divides first, which would lose small values.
  const bool widens = dtype == DDP_FLOAT16 && is_on_nccl(group, bucket) && group.size() > 1;
  return widens ? DDP_FLOAT32 : dtype;
}

}  // namespace

Dtype Averaging::flat_dtype(DdpBuiltinHook hook, const Group& group, const Bucket& bucket) {
  return bucket.gpu() ? sent_dtype(hook, group, bucket) : bucket.dtype();
}

Averaging::Averaging(DdpBuiltinHook hook, const Group& group, const Bucket& bucket, Tensor flat,
                     double factor, int64_t divisor)
    : flat_(std::move(flat)) {
  request_.label = "DDP's averaging of gradients";
  if (is_on_nccl(group, bucket)) {
    request_.reduce_op = DDP_PREMUL_SUM;
    request_.premul_factor = factor / static_cast<double>(divisor);
    request_.may_round_factor = true;
  } else {
    // Here a mean of half types accumulates in float32, so it need not divide first.
    request_.reduce_op = DDP_AVG;
    request_.divisor = divisor;
    scale_values(flat_, factor);
  }
  if (quantizes(hook, group, bucket)) {
    request_.quantization = {quantized_bits(hook), bucket.feedback()};
  }
  const Dtype dtype = sent_dtype(hook, group, bucket);
  request_.outputs.push_back(dtype == flat_.dtype ? flat_ : empty_of_dtype(flat_, dtype));
  if (dtype != flat_.dtype) copy_values(request_.outputs[0], flat_);
}

void Averaging::run(Group& group) {
  request_.agreed = true;
  group.run(request_);
  decompress();
}

void Averaging::start(Group& group) {
  request_.agreed = flat_.gpu().has_value();
  work_ = group.start(Request(request_));
}

std::shared_ptr<Work> Averaging::finish() {
  work_->order_streams_after();
  decompress();
  return work_;
}

void Averaging::decompress() {
  if (request_.outputs[0].dtype != flat_.dtype) copy_values(flat_, request_.outputs[0]);
}

GradBucket::GradBucket(const Bucket& bucket, const Tensor& flat, bool is_last)
    : index_(bucket.index()),
      is_last_(is_last),
      buffer_(&buffers_.emplace_back(part_of(flat, 0, flat.shape))) {
  for (const Bucket::Slot& slot : bucket.slots()) {
    const Tensor value = slot.parameter->value(Access::kWrite);
    members_.push_back({slot.parameter->name, OwnedTensor(value),
                        OwnedTensor(part_of(flat, slot.offset, value.shape))});
  }
}

void GradBucket::set_buffer(const Tensor& result) {
  const Tensor& flat = buffers_.front().tensor();
  require(result.count == flat.count && !result.sparse, "a hook's result must be dense and have ",
          flat.count, " elements, as its bucket does, but is ", result.describe());
  require(result.impl != nullptr || result.device_type == flat.device_type,
          "a hook's result in plain memory must be on its bucket's device, but is ",
          result.describe());
  const auto alike =
      std::ranges::find(buffers_, result.dtype, [](auto& buffer) { return buffer.tensor().dtype; });
  buffer_ = alike != buffers_.end() ? &*alike
                                    : &buffers_.emplace_back(empty_of_dtype(flat, result.dtype));
  copy_values(buffer_->tensor(), result);
}

void GradBucket::settle() {
  if (buffer_ != &buffers_.front()) copy_values(buffers_.front().tensor(), buffer_->tensor());
}

GradBucket::Member& GradBucket::member(int64_t index) {
  require(index >= 0 && index < member_count(), "the bucket has ", member_count(),
          " parameters, so none has the index ", index);
  return members_[index];
}

}  // namespace ddpffi
