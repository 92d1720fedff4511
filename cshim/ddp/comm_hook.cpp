#include "ddp/comm_hook.h"

namespace ddpffi {
namespace {

Tensor empty_of_dtype(Tensor form, Dtype dtype) {
  form.dtype = dtype;
  return empty_like(form);
}

}  // namespace

// A mean of half types accumulates in float32, so unlike torch's hooks these need not divide first.
// But on NCCL a mean of float16 also travels as float32, which that hook is meant to avoid.
Averaging::Averaging(DdpBuiltinHook hook, const Group& group, const Bucket& bucket, Tensor flat,
                     int64_t divisor)
    : flat_(std::move(flat)),
      sent_(flat_),
      divisor_(divisor),
      divides_first_(hook == DDP_HOOK_FP16_COMPRESS && flat_.gpu() && group.options().uses_nccl()) {
  Dtype dtype = flat_.dtype;
  const bool is_wide = dtype == DDP_FLOAT32 || dtype == DDP_FLOAT64;
  if (is_wide && hook == DDP_HOOK_FP16_COMPRESS) dtype = DDP_FLOAT16;
  if (is_wide && hook == DDP_HOOK_BF16_COMPRESS) dtype = DDP_BFLOAT16;
  if (quantized_bits(hook) > 0 && !is_complex(dtype) && group.team().hosts().size() > 1) {
    dtype = DDP_FLOAT32;
    quantization_ = {quantized_bits(hook), bucket.feedback()};
  }
  if (dtype == flat_.dtype) return;
  sent_ = empty_of_dtype(flat_, dtype);
  copy_values(sent_, flat_);
}

Request Averaging::request() const {
  Request request(Op::kAllReduce);
  request.outputs.push_back(sent_);
  request.reduce_op = divides_first_ ? DDP_PREMUL_SUM : DDP_AVG;
  request.premul_factor = 1 / static_cast<double>(divisor_);
  request.divisor = divisor_;
  request.quantization = quantization_;
  request.label = "DDP's averaging of gradients";
  return request;
}

void Averaging::run(Group& group) {
  Request blocking = request();
  blocking.agreed = true;
  group.run(blocking);
  decompress();
}

void Averaging::start(Group& group) {
  Request started = request();
  started.agreed = sent_.gpu().has_value();
  work_ = group.start(std::move(started));
}

std::shared_ptr<Work> Averaging::finish() {
  work_->order_streams_after();
  decompress();
  return work_;
}

void Averaging::decompress() {
  if (sent_.dtype == flat_.dtype) return;
  copy_values(flat_, sent_);
  if (!sent_.gpu()) return;
  // They were allocated during backward, perhaps on another stream, and may be freed before the
  // copy.
  cuda()->record_stream(sent_);
  cuda()->record_stream(flat_);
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
