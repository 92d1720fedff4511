// How a bucket's flat tensor is reduced: by a built-in hook, or by the host's.
#pragma once

#include "ddp/bucket.h"

namespace ddpffi {

// One all-reduce of a flat tensor by a built-in hook.
class Averaging {
 public:
  Averaging(DdpBuiltinHook hook, Tensor flat, int64_t divisor);

  // The ranks have compared their models already.
  void run(Group& group);
  void start(Group& group);
  // After start(). The flat tensor then holds the result, as this thread's streams see it. Returns
  // the work, which on NCCL may yet fail.
  std::shared_ptr<Work> land();

 private:
  Request request() const;
  void decompress();

  Tensor flat_;
  // What is sent: the flat tensor, or its compressed copy.
  Tensor sent_;
  int64_t divisor_;
  std::shared_ptr<Work> work_;
};

// What the host's hook is shown.
class GradBucket {
 public:
  struct Member {
    std::string name;
    OwnedTensor parameter;
    OwnedTensor gradient;
  };

  GradBucket(const Bucket& bucket, const Tensor& flat, int64_t index, bool is_last);

  int64_t index() const { return index_; }
  bool is_last() const { return is_last_; }
  OwnedTensor& buffer() { return *buffer_; }
  void set_buffer(const Tensor& result);
  // After the hook: leaves the buffer's values in the flat tensor.
  void settle();
  int64_t member_count() const { return std::ssize(members_); }
  Member& member(int64_t index);

 private:
  int64_t index_;
  bool is_last_;
  // The flat tensor, then one for each other dtype that the buffer has had: views stay lent.
  std::list<OwnedTensor> buffers_;
  OwnedTensor* buffer_;
  std::vector<Member> members_;
};

// Returns once the bucket's buffer holds the result.
using HostHook = std::function<void(const std::shared_ptr<GradBucket>&)>;

}  // namespace ddpffi
