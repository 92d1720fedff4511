// A reducer's work on one group: the buckets, and the syncs that reduce them.
#pragma once

#include "ddp/buckets/overlap.h"
#include "ddp/replicas.h"

namespace ddpffi {

struct ReducerOptions {
  int64_t bucket_cap_bytes = 25 << 20;
  bool broadcast_buffers = true;
  bool broadcast_at_start = true;
  bool meet_at_first_sync = false;
  bool checks_for_replaced = true;
  bool gradient_as_bucket_view = false;
  DdpOnDivergence on_divergence = DDP_DIVERGENCE_DEFAULT;
};

// What a reducer keeps when it moves to another group.
struct ReducerState {
  const ReducerOptions options;
  // Registered with listen_for_nccl_calls once a bucket is on a GPU.
  void (*const before_nccl_call)();
  Model model{};
  Arrivals arrivals{};
  DdpBuiltinHook builtin_hook = DDP_HOOK_ALLREDUCE;
  std::shared_ptr<RuntimeHook> runtime_hook{};
  // See DDP_set_weight.
  std::atomic<double> weight{1};
  // See Overlap. It is atomic because any thread may notice that a backward has raised.
  std::atomic<bool> overlap_is_stale{false};
  // A backward has made an NCCL call that may or may not have come before a gradient of this model.
  // Ranks cannot count such calls alike, so from then on the buckets wait for the sync.
  bool has_uncounted_calls = false;
  // Issued when a sync has ended, so that a runtime which raises it leaves no peer waiting.
  std::string pending_warning{};
};

// Every method must be called under the reducer's lock.
class Synchronizer {
 public:
  // With uneven inputs, a rank that has run out adds zeros. With kReceiving it also gets the mean.
  enum class Role : uint8_t { kTraining, kOutOfInputs, kReceiving };

  // Every rank calls. Checks that the models match, and returns rank 0's `order`.
  static uint64_t agree_on_model(ReducerState& state, Group& group, uint64_t order,
                                 bool broadcasts);
  // `identity` is the result of agree_on_model, or 0 if that has not been called yet.
  Synchronizer(ReducerState& state, std::shared_ptr<Group> group, uint64_t identity);
  ~Synchronizer();

  const std::shared_ptr<Group>& group() const { return group_; }
  int64_t sync_count() const { return sync_count_; }
  bool has_agreed_on_model() const { return identity_ != 0; }
  // Null if buckets are reduced only after backward.
  Overlap* overlap() const { return overlap_.get(); }
  bool is_on_nccl() const { return overlap_ && overlap_->is_on_nccl(); }
  BufferUpdates& buffer_updates() { return buffer_updates_; }

  // Every rank calls. `order` lists the parameters' indices as their gradients should arrive.
  void lay_out_buckets(uint64_t parameters_hash, const std::vector<size_t>& order);
  // Must be called before the model's parameters change.
  void unbind_buckets();
  // Every rank calls. Runs one sync, and returns whether any rank was still training.
  bool run(Role role, bool divide_by_active);
  // Every rank calls once all are out of inputs. Broadcasts the model of the rank that trained
  // last, and returns the value for DDP_last_to_join.
  int64_t end_uneven_inputs();

 private:
  struct Report;
  struct Agreement;

  bool is_on_shm() const { return std::string_view(group_->backend()) == "shm"; }
  bool averages() const { return !state_.runtime_hook && state_.builtin_hook != DDP_HOOK_NOOP; }
  bool checks_replicas() const;
  void bind_buckets();
  Report make_report(Agreement& agreement, bool divide_by_active);
  void report_launches(Report& report, Agreement& agreement);
  void drop_overlap();
  void check_taken_gradients(const std::vector<Report>& reports, Agreement& agreement);
  void require_same_model(const std::vector<Report>& reports);
  void check_replicas(const std::vector<Report>& reports, Agreement& agreement);
  std::vector<Report> exchange_reports(Agreement& agreement, bool divide_by_active);
  void compare_weights(const std::vector<Report>& reports, Agreement& agreement);
  Agreement agree(Role role, bool divide_by_active);
  bool starts_following_arrivals(const Agreement& agreement) const;
  void update_layout(const Agreement& agreement);
  std::vector<Bucket*> finish_overlap(Agreement& agreement, bool has_mixed_kinds);
  void add_means_to_gradients(const std::vector<Overlap::Planned>& finished,
                              const Agreement& agreement);
  void reduce_buckets(Agreement& agreement);
  void update_feedback(const std::vector<Bucket*>& used, const Agreement& agreement);
  void run_hook(Bucket& bucket, const Tensor& flat, Agreement& agreement, bool is_last);
  void wait_for_gpus(const Works& works);
  void reduce_sparse(const Agreement& agreement);

  ReducerState& state_;
  const ReducerOptions& options_ = state_.options;
  Model& model_ = state_.model;
  const std::shared_ptr<Group> group_;
  // Tells apart the models that share a group.
  const uint64_t identity_;
  int64_t sync_count_ = 0;
  // Of the ranks' weights in the last sync, or 0 for a plain mean. See compare_weights.
  uint64_t weights_hash_ = 0;
  // The lowest rank that trained in the last step.
  int64_t leader_ = 0;
  BufferUpdates buffer_updates_;
  ReplicaCheck replicas_;
  bool has_diverged_ = false;
  // Since the last DDP_join ended, some rank has synced while another was out of inputs.
  bool has_uneven_steps_ = false;
  // The syncs since the parameters were last broadcast in which rounding had made them differ.
  int64_t inexact_syncs_ = 0;
  std::vector<std::unique_ptr<Bucket>> buckets_;
  // The parameters' hash when the buckets were laid out, or 0 if they must be laid out again.
  uint64_t layout_hash_ = 0;
  bool follows_arrivals_ = false;
  bool bound_ = false;
  std::unique_ptr<Overlap> overlap_;
};

// What the ranks decide in the first part of a sync, which sync_agreement.cpp implements.
struct Synchronizer::Agreement {
  Role role;
  uint64_t parameters_hash = 0;
  int64_t active_ranks = 0;
  int64_t divisor = 0;
  // What this rank multiplies its gradients by, so that their plain mean is the weighted one.
  double factor = 1;
  double weight = 1;
  double total_weight = 0;
  // Of the ranks that are not out of inputs.
  double active_weight = 0;
  bool has_same_weights = true;
  // These two say whether that is so on any rank. See Overlap.
  bool has_taken_gradients = false;
  bool has_taken_invalid_gradients = false;
  size_t launched = 0;
  bool saw_arrivals = false;
  bool caches_alike = false;
  bool nccl_calls_alike = false;
  bool realigns_parameters = false;
  // What the sync has started on GPUs, to wait for once at its end.
  Works on_gpu{};
  // A GradientState for each parameter, then whether each planned bucket is stale.
  std::vector<uint8_t> states{};
  size_t parameter_count = 0;

  bool out_of_inputs() const { return role != Role::kTraining; }
  bool takes_result() const { return role != Role::kOutOfInputs; }
  uint8_t kinds(size_t index) const {
    return states[index] & (ModelTensor::kDense | ModelTensor::kSparse);
  }
  bool is_dense(const Bucket::Slot& slot) const {
    return (states[slot.parameter_index] & ModelTensor::kDense) != 0;
  }
  bool is_stale(size_t index) const { return states[parameter_count + index] != 0; }
};

}  // namespace ddpffi
