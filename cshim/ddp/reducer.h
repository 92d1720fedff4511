// Averages a model's gradients across a group at the end of every backward. reducer.cpp has what
// happens between syncs, and sync.cpp one sync.
#pragma once

#include "ddp/overlap.h"
#include "ddp/plain_model_tensor.h"
#include "ddp/replicas.h"

namespace ddpffi {

struct ReducerOptions {
  int64_t bucket_cap_bytes = 25 << 20;
  bool broadcast_buffers = true;
  bool broadcast_at_start = true;
  bool meet_at_first_sync = false;
  bool checks_for_replaced = true;
  DdpOnDivergence on_divergence = DDP_DIVERGENCE_DEFAULT;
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
  explicit Reducer(const ReducerOptions& options);
  ~Reducer() override;

  void set_failure_callback(FailureCallback callback) { on_failure_ = std::move(callback); }
  void set_group(const std::shared_ptr<Group>& group);
  void rebind(const NamedTensors& parameters, const NamedTensors& buffers);
  void set_sync_enabled(bool enabled) { sync_enabled_ = enabled; }
  void set_hook(DdpBuiltinHook builtin, HostHook host = nullptr);
  void set_presync_hook(std::function<void()> hook);
  int64_t gradient_count() const { return gradient_count_; }

  void set_gradient(const std::string& name, const Tensor& gradient);
  void mark_ready(const std::string& name);
  bool has_gradient(const std::string& name);

  void sync();
  void join(bool divide_by_active);
  void join_step(bool divide_by_active);
  int64_t last_to_join() const { return last_to_join_; }
  void update_buffers();

 private:
  struct Report;
  struct Agreement;
  // A rank that has joined adds zeros. One that listens also takes the mean.
  enum class Role : uint8_t { kTraining, kJoined, kListening };

  std::unique_lock<std::recursive_mutex> lock() override;
  bool on_gradient(ModelTensor& parameter, Arrival arrival) override;
  bool finish_backward() override;
  void abandon_backward() override;
  void report_later(const Error& error) override;
  bool has_replaced_parameter() override;

  static void before_nccl_call();
  static void make_way_in(uint64_t first, uint64_t end);
  void make_way_for_nccl_call();
  bool is_on_nccl() const { return overlap_ && overlap_->is_on_nccl(); }

  std::unique_lock<std::recursive_mutex> lock_between_syncs();
  PlainModelTensor& plain_parameter(const std::string& name);
  std::string settings() const;
  void meet(const std::shared_ptr<Group>& group, bool broadcasts);
  void move_to(std::shared_ptr<Group> group);
  void take_over_from_others();
  static void update_unused_buffers();
  void note_buffer_updates();
  bool is_on_shm() const { return std::string_view(group_->backend()) == "shm"; }
  void unbind_buckets();
  void bind_buckets();
  void lay_out_buckets(uint64_t parameters_hash, const std::vector<size_t>& order);

  bool averages() const { return !host_hook_ && builtin_hook_ != DDP_HOOK_NOOP; }
  bool checks_replicas() const;
  bool synchronize(Role role, bool divide_by_active);
  Report make_report(Agreement& agreement, bool divide_by_active);
  void report_flights(Report& report, Agreement& agreement);
  void require_same_model(const std::vector<Report>& reports);
  void check_replicas(const std::vector<Report>& reports, Agreement& agreement);
  std::vector<Report> exchange_reports(Agreement& agreement, bool divide_by_active);
  Agreement agree(Role role, bool divide_by_active);
  bool update_layout(const Agreement& agreement);
  void reduce_buckets(Agreement& agreement);
  void run_hook(Bucket& bucket, const Tensor& flat, Agreement& agreement, bool is_last);
  void wait_for_gpus(const Works& works);
  void reduce_sparse(const Agreement& agreement);

  const ReducerOptions options_;
  const uint64_t fork_generation_;
  FailureCallback on_failure_;
  std::atomic<bool> sync_enabled_{true};
  std::atomic<int64_t> gradient_count_{0};
  std::atomic<int64_t> last_to_join_{-1};
  // See Overlap. Any thread may be the one to notice that a backward has raised.
  std::atomic<bool> overlap_spoiled_{false};
  std::atomic<bool> backward_has_raised_{false};

  // Recursive, because a hook may call back.
  std::recursive_mutex mutex_;
  bool synchronizing_ = false;
  bool in_presync_hook_ = false;
  Model model_;
  BufferUpdates buffer_updates_;
  bool has_buffer_updates_ = false;
  // Of the last sync. Another thread must not write buffers, as a forward may be reading them.
  std::thread::id syncing_thread_;
  std::shared_ptr<void> backward_check_;
  Arrivals arrivals_;
  DdpBuiltinHook builtin_hook_ = DDP_HOOK_ALLREDUCE;
  std::shared_ptr<HostHook> host_hook_;
  std::function<void()> presync_hook_;

  // The rest starts afresh in each group. This is null once another reducer has taken over.
  std::shared_ptr<Group> group_;
  // Tells the models on one group apart. 0 until the ranks have met.
  uint64_t identity_ = 0;
  int64_t sync_count_ = 0;
  // The lowest rank that trained in the last step.
  int64_t leader_ = 0;
  ReplicaCheck replicas_;
  bool has_parted_ = false;
  // Since the last DDP_join ended, some rank has synced while another had joined.
  bool has_uneven_steps_ = false;
  // Since the parameters were last broadcast, the syncs in which rounding had made them differ.
  int64_t inexact_syncs_ = 0;
  std::string untold_warning_;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  // The parameters' hash when the buckets were laid out.
  uint64_t layout_hash_ = 0;
  bool follows_arrivals_ = false;
  bool bound_ = false;
  std::unique_ptr<Overlap> overlap_;
};

}  // namespace ddpffi
