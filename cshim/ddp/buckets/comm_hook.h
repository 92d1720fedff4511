// How a bucket's flat tensor is reduced: by a built-in hook, or by the runtime's.
#pragma once

#include "ddp/buckets/bucket.h"

namespace ddpffi {

// 8 or 4 for a hook that quantizes, and otherwise 0.
inline int quantized_bits(DdpBuiltinHook hook) {
  return hook == DDP_HOOK_INT8_COMPRESS ? 8 : hook == DDP_HOOK_INT4_COMPRESS ? 4 : 0;
}

// One all-reduce of a flat tensor by a built-in hook.
class Averaging {
 public:
  // What the flat tensor must be. On a GPU, the copies into and out of it also convert.
  static Dtype flat_dtype(DdpBuiltinHook hook, const Group& group, const Bucket& bucket);
  // `flat` holds the gradients of `bucket`, which this rank multiplies by `factor`.
  Averaging(DdpBuiltinHook hook, const Group& group, const Bucket& bucket, Tensor flat,
            double factor, int64_t divisor);

  // The ranks must have compared their models before either of these.
  void run(Group& group);
  void start(Group& group);
  // Call after start(). Later work on this thread's streams then sees the result in the flat
  // tensor. Returns the work, which on NCCL may still fail.
  std::shared_ptr<Work> finish();

 private:
  void decompress();

  Tensor flat_;
  // Its tensor is the flat one, or on the CPU a converted copy of that.
  Request request_{Op::kAllReduce};
  std::shared_ptr<Work> work_;
};

// A bucket as the runtime's hook sees it.
class GradBucket {
 public:
  struct Member {
    std::string name;
    OwnedTensor parameter;
    OwnedTensor gradient;
  };

  GradBucket(const Bucket& bucket, const Tensor& flat, bool is_last);

  int64_t index() const { return index_; }
  bool is_last() const { return is_last_; }
  OwnedTensor& buffer() { return *buffer_; }
  void set_buffer(const Tensor& result);
  // Call after the hook. Copies the buffer's values to the flat tensor, if the two differ.
  void settle();
  int64_t member_count() const { return std::ssize(members_); }
  Member& member(int64_t index);

 private:
  int64_t index_;
  bool is_last_;
  // The flat tensor, then one for each other dtype that was set. The hook may hold views of any.
  std::list<OwnedTensor> buffers_;
  OwnedTensor* buffer_;
  std::vector<Member> members_;
};

// Returns once the bucket's buffer holds the result.
using RuntimeHook = std::function<void(const std::shared_ptr<GradBucket>&)>;

}  // namespace ddpffi
