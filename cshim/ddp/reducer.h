// Averages a model's gradients across a group at the end of every backward. This class follows
// backward and decides when to sync, and its Synchronizer does the communication.
#pragma once

#include "ddp/plain_model_tensor.h"
#include "ddp/sync.h"

namespace ddpffi {

class Reducer final : public GradientListener, public std::enable_shared_from_this<Reducer> {
 public:
  using NamedTensors = std::vector<NamedTensor>;
  // Returns whether the runtime will report the error.
  using FailureCallback = std::function<bool(const Error&)>;

  // See DDP_New, and the DDP_* function of each method's name.
  static std::shared_ptr<Reducer> create(const std::shared_ptr<Group>& group,
                                         const NamedTensors& parameters,
                                         const NamedTensors& buffers,
                                         const ReducerOptions& options);
  explicit Reducer(const ReducerOptions& options);
  ~Reducer() override;

  void set_failure_callback(FailureCallback callback) { on_failure_ = std::move(callback); }
  void set_group(const std::shared_ptr<Group>& group);
  void rebind(const NamedTensors& parameters, const NamedTensors& buffers);
  void set_sync_enabled(bool enabled) { sync_enabled_ = enabled; }
  void set_weight(double weight) { state_.weight = weight; }
  void set_hook(DdpBuiltinHook builtin, RuntimeHook runtime_hook = nullptr);
  void set_presync_hook(std::function<void()> hook);
  int64_t gradient_count() const { return gradient_count_; }

  void set_gradient(const std::string& name, const Tensor& gradient);
  void mark_ready(const std::string& name);
  bool has_gradient(const std::string& name);

  void sync();
  void join(bool divide_by_active);
  void join_step(bool divide_by_active) { synchronize(Role::kReceiving, divide_by_active); }
  int64_t last_to_join() const { return last_to_join_; }
  void update_buffers();

 private:
  using Role = Synchronizer::Role;

  std::unique_lock<std::recursive_mutex> lock() override;
  bool on_gradient(ModelTensor& parameter, Arrival arrival) override;
  bool finish_backward() override;
  void abandon_backward() override;
  void report_later(const Error& error) override;
  bool has_replaced_parameter() override;
  bool must_hear_of_early_failure() override;

  static void before_nccl_call();
  static void launch_due_buckets_of(uint64_t first, uint64_t end);
  void launch_due_buckets();
  void abandon_overlap_if_raised();
  void forget_backward();

  std::unique_lock<std::recursive_mutex> lock_between_syncs();
  PlainModelTensor& plain_parameter(const std::string& name);
  void agree_on_model(const std::shared_ptr<Group>& group, bool broadcasts);
  void move_to(const std::shared_ptr<Group>& group, uint64_t identity = 0);
  void take_over_from_others();
  static void update_unused_buffers();
  bool synchronize(Role role, bool divide_by_active);

  ReducerState state_;
  const ReducerOptions& options_ = state_.options;
  Model& model_ = state_.model;
  const uint64_t fork_generation_ = fork_generation();
  FailureCallback on_failure_;
  std::atomic<bool> sync_enabled_{true};
  std::atomic<int64_t> gradient_count_{0};
  std::atomic<int64_t> last_to_join_{-1};
  std::atomic<bool> backward_has_raised_{false};

  // Recursive, because a hook may call back.
  std::recursive_mutex mutex_;
  bool synchronizing_ = false;
  bool in_presync_hook_ = false;
  // The thread of the last sync. No other may write buffers, since a forward may be reading them.
  std::thread::id syncing_thread_;
  std::shared_ptr<void> backward_check_;
  std::function<void()> presync_hook_;
  // Null once another reducer has taken over the model.
  std::unique_ptr<Synchronizer> sync_;
};

}  // namespace ddpffi
