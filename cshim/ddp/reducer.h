// Averages a model's gradients across a group at the end of every backward.
#pragma once

#include "ddp/overlap.h"

namespace ddpffi {

struct ReducerOptions {
  int64_t bucket_cap_bytes = 25 << 20;
  bool broadcast_buffers = true;
  bool broadcast_at_start = true;
};

class Reducer final : public GradientListener, public std::enable_shared_from_this<Reducer> {
 public:
  using NamedTensors = std::vector<NamedTensor>;
  // Returns whether the host will report the error.
  using FailureCallback = std::function<bool(const Error&)>;

  // See DDP_New, and the DDP_* function of each method's name.
  static std::shared_ptr<Reducer> create(const std::shared_ptr<Group>& group,
                                         const NamedTensors& parameters,
                                         const NamedTensors& buffers,
                                         const ReducerOptions& options);
  Reducer(std::shared_ptr<Group> group, const ReducerOptions& options);
  ~Reducer() override;

  void set_failure_callback(FailureCallback callback) { on_failure_ = std::move(callback); }
  void rebind(const NamedTensors& parameters, const NamedTensors& buffers);
  void set_sync_enabled(bool enabled) { sync_enabled_ = enabled; }
  void sync();
  void join(bool divide_by_active);
  void set_hook(DdpBuiltinHook builtin, HostHook host = nullptr);

 private:
  struct Report;
  struct Agreement;

  std::unique_lock<std::recursive_mutex> lock() override;
  bool on_gradient(ModelTensor& parameter) override;
  bool finish_backward() override;
  void abandon_backward() override;

  bool is_on_shm() const { return std::string_view(group_->backend()) == "shm"; }
  std::string settings() const;
  void unbind_buckets();
  void bind_buckets(uint64_t parameters_hash);
  Agreement agree(bool joined, bool divide_by_active);
  bool synchronize(bool joined, bool divide_by_active);
  void reduce_buckets(const Agreement& agreement, bool joined);
  void run_hook(Bucket& bucket, const Tensor& flat, const Agreement& agreement, int64_t index,
                bool is_last);
  void reduce_sparse(const Agreement& agreement, bool joined);

  const std::shared_ptr<Group> group_;
  const ReducerOptions options_;
  const uint64_t fork_generation_;
  FailureCallback on_failure_;
  std::atomic<bool> sync_enabled_{true};

  // Recursive, because a hook may call back.
  std::recursive_mutex mutex_;
  bool synchronizing_ = false;
  // Tells the models on one group apart.
  uint64_t identity_ = 0;
  Model model_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  // The parameters' hash when the buckets were laid out.
  uint64_t layout_hash_ = 0;
  bool bound_ = false;
  std::unique_ptr<Overlap> overlap_;
  DdpBuiltinHook builtin_hook_ = DDP_HOOK_ALLREDUCE;
  std::shared_ptr<HostHook> host_hook_;
  // The lowest rank that trained in the last step.
  int64_t leader_ = 0;
};

}  // namespace ddpffi
