#include "ddp/sync.h"

#include <bit>

#include "base/hash.h"
#include "ddp/exchange.h"
#include "gpu/devices.h"
#include "group/create.h"

namespace ddpffi {
namespace {

std::string settings_of(const ReducerOptions& options) {
  constexpr std::array kOnDivergence{"", ", a warning on divergence", ", an error on divergence",
                                     ", no check for divergence"};
  return concat("buckets of ", options.bucket_cap_bytes, " bytes",
                options.broadcast_buffers ? "" : ", no broadcast of buffers",
                options.broadcast_at_start ? "" : ", no broadcast at the start",
                kOnDivergence[options.on_divergence]);
}

template <class Report, class Field>
bool are_alike(const std::vector<Report>& reports, Field Report::* field) {
  return std::ranges::count(reports, reports[0].*field, field) == std::ssize(reports);
}

template <class Report, class Field>
void require_equal(const std::vector<Report>& reports, Field Report::* field, const char* opening,
                   const char* what) {
  if (are_alike(reports, field)) return;
  std::vector<std::string> texts;
  texts.reserve(reports.size());
  for (const Report& report : reports) texts.push_back(concat(what, report.*field));
  throw disagreement_error(opening, "had", texts);
}

}  // namespace

// What every rank tells the others first. In an ordinary step nothing more needs to be said.
struct Synchronizer::Report {
  uint64_t identity;
  uint64_t model_hash;
  uint64_t caches_hash;
  // 0 if the rank took no sample.
  uint64_t sample_hash;
  uint64_t nccl_calls_hash;
  double weight;
  uint32_t arithmetic_hash;
  // A parameter whose gradient arrived and has gone again, or -1.
  int32_t lost_gradient;
  uint32_t launched = 0;
  // A DdpBuiltinHook, or -1 for the runtime's.
  int32_t hook;
  bool out_of_inputs;
  bool divide_by_active;
  bool saw_arrivals;
  bool has_new_parameters = false;
  bool keeps_graph;
  bool has_uncounted_calls;
  bool has_abandoned_overlap = false;
  // Every parameter has a dense gradient, and no launched bucket is stale.
  bool ordinary;
};

struct Synchronizer::Agreement {
  Role role;
  uint64_t parameters_hash = 0;
  int64_t active_ranks = 0;
  int64_t divisor = 0;
  // What this rank multiplies its gradients by, so that their plain mean is the weighted one.
  double factor = 1;
  bool has_same_weights = true;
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

uint64_t Synchronizer::agree_on_model(ReducerState& state, Group& group, uint64_t order,
                                      bool broadcasts) {
  // A buffer that a step has added comes last, but not on a rank that is new to the job.
  state.model.buffers.sort();
  state.model.compare_across(group, state.options.broadcast_buffers || broadcasts,
                             settings_of(state.options));
  const uint64_t identity = all_gather(group, order, "wrapping a DDP model")[0];
  if (broadcasts) {
    broadcast_tensors(group, state.model.parameters.all(), 0, "DDP's broadcast of parameters");
    state.model.broadcast_buffers(group, 0, "DDP's broadcast of buffers");
  }
  return identity;
}

Synchronizer::Synchronizer(ReducerState& state, std::shared_ptr<Group> group, uint64_t identity)
    : state_(state), group_(std::move(group)), identity_(identity) {
  group_->add_user();
}

Synchronizer::~Synchronizer() {
  unbind_buckets();
  overlap_.reset();
  group_->remove_user();
}

void Synchronizer::unbind_buckets() {
  if (!std::exchange(bound_, false)) return;
  state_.overlap_is_stale = true;
  for (const auto& bucket : buckets_) bucket->unbind();
}

void Synchronizer::bind_buckets() {
  if (std::exchange(bound_, true)) return;
  for (const auto& bucket : buckets_) bucket->bind(model_.parameters.all());
}

void Synchronizer::lay_out_buckets(uint64_t parameters_hash, const std::vector<size_t>& order) {
  unbind_buckets();
  // A runtime's hook expects no gaps, and never gets buckets that follow the arrivals.
  buckets_ = Bucket::lay_out(model_.parameters.all(), order, options_.bucket_cap_bytes, is_on_shm(),
                             follows_arrivals_);
  layout_hash_ = parameters_hash;
  bind_buckets();

  std::optional<int32_t> gpu;
  for (const auto& bucket : buckets_) {
    if (!gpu) gpu = bucket->gpu();
  }
  if (gpu) require_gpu("a model on a GPU", *gpu);
  // On shm the reduction is work for the same cores, so starting it early gains nothing.
  if (!overlap_ && (gpu || (!is_on_shm() && buckets_.size() > 1 && group_->size() > 1))) {
    const auto own_group = split_group(*group_, 0, 0, group_->options());
    group_->share_failure_with(own_group);
    overlap_ = std::make_unique<Overlap>(own_group, state_.arrivals, state_.overlap_is_stale);
  }
  if (!gpu) return;
  listen_for_nccl_calls(state_.before_nccl_call);
  overlap_->connect_nccl(*gpu);
}

bool Synchronizer::run(Role role, bool divide_by_active) {
  if (role == Role::kTraining && state_.weight == 0) {
    role = Role::kReceiving;
    // The gradients that no other rank has would otherwise stay.
    for (const auto& parameter : model_.parameters.all()) parameter->remove_gradient();
  }
  Agreement agreement = agree(role, divide_by_active);
  if (agreement.active_ranks == 0) {
    if (is_on_nccl()) overlap_->finish(agreement.on_gpu);
    wait_for_gpus(agreement.on_gpu);
    return false;
  }
  reduce_buckets(agreement);
  reduce_sparse(agreement);
  if (options_.broadcast_buffers) {
    model_.broadcast_buffers(*group_, leader_, "DDP's broadcast of buffers", agreement.caches_alike,
                             &agreement.on_gpu, &buffer_updates_);
  }
  if (agreement.realigns_parameters) {
    broadcast_tensors(*group_, model_.parameters.all(), leader_, "DDP's broadcast of parameters",
                      &agreement.on_gpu);
  }
  wait_for_gpus(agreement.on_gpu);
  buffer_updates_.confirm();
  const bool is_mean = group_->size() > 1 && state_.builtin_hook != DDP_HOOK_NOOP;
  for (const auto& parameter : model_.parameters.all()) parameter->end_sync(is_mean);
  return true;
}

int64_t Synchronizer::end_uneven_inputs() {
  const bool was_uneven = std::exchange(has_uneven_steps_, false);
  buffer_updates_.clear();
  failing_on_error(*group_, [&] {
    broadcast_tensors(*group_, model_.parameters.all(), leader_, "DDP's join");
    if (options_.broadcast_buffers) model_.broadcast_buffers(*group_, leader_, "DDP's join");
  });
  return was_uneven ? leader_ : -1;
}

void Synchronizer::wait_for_gpus(const Works& works) {
  if (works.empty()) return;
  for (const auto& work : works) work->wait();
  // See GpuBackend::issue_if_agreed.
  barrier(*group_, "the end of DDP's sync");
}

bool Synchronizer::checks_replicas() const {
  if (options_.on_divergence == DDP_DIVERGENCE_IGNORE || has_diverged_ || group_->size() == 1) {
    return false;
  }
  return options_.on_divergence != DDP_DIVERGENCE_DEFAULT || state_.builtin_hook != DDP_HOOK_NOOP;
}

Synchronizer::Report Synchronizer::make_report(Agreement& agreement, bool divide_by_active) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool out_of_inputs = agreement.out_of_inputs();
  agreement.parameters_hash = model_.parameters.hash();
  agreement.parameter_count = parameters.size();
  Report report{
      .identity = identity_,
      .model_hash =
          agreement.parameters_hash + (options_.broadcast_buffers ? 3 * model_.buffers.hash() : 0),
      .caches_hash = options_.broadcast_buffers ? model_.caches.hash() : 0,
      .sample_hash = checks_replicas() && !out_of_inputs
                         ? replicas_.take_sample(parameters, sync_count_ + 1)
                         : 0,
      .nccl_calls_hash = state_.arrivals.nccl_calls_hash(parameters),
      .weight = state_.weight,
      .arithmetic_hash = static_cast<uint32_t>(arithmetic_hash()),
      .lost_gradient = -1,
      .hook = state_.runtime_hook ? -1 : state_.builtin_hook,
      .out_of_inputs = out_of_inputs,
      .divide_by_active = divide_by_active,
      .saw_arrivals = state_.arrivals.any(),
      .keeps_graph = loaded_torch_plugin != nullptr && torch_plugin().backward_keeps_graph(),
      .has_uncounted_calls = state_.has_uncounted_calls,
      .ordinary = true};
  for (const auto& parameter : parameters) {
    if (options_.checks_for_replaced && parameter->is_abandoned()) {
      fail(DDP_ERROR_INVALID_ARGUMENT, "only the reducer still holds the parameter ",
           parameter->name,
           ", so the model has replaced or removed it: tell DDP_rebind, or else each rank trains "
           "alone");
    }
    if (averages() && quantized_bits(state_.builtin_hook) > 0 && parameter->form().gpu) {
      fail(DDP_ERROR_UNSUPPORTED, "the int8 and int4 hooks are for CPU memory, but the parameter ",
           parameter->name, " is on a GPU");
    }
    if (parameter->is_new) report.has_new_parameters = true;
    const uint8_t state = parameter->prepare_gradient(out_of_inputs);
    if (state == ModelTensor::kNone && !out_of_inputs && state_.builtin_hook != DDP_HOOK_NOOP &&
        state_.arrivals.had_gradient(*parameter)) {
      report.lost_gradient = static_cast<int32_t>(agreement.states.size());
    }
    agreement.states.push_back(parameter->trained ? state : uint8_t{ModelTensor::kNone});
    if (parameter->trained && state != ModelTensor::kDense) report.ordinary = false;
  }
  if (out_of_inputs || agreement.parameters_hash != layout_hash_) state_.overlap_is_stale = true;
  return report;
}

void Synchronizer::report_launches(Report& report, Agreement& agreement) {
  // A peer that has launched more may be waiting for its GPU, and would never send its report.
  if (is_on_nccl()) overlap_->launch_up_to(overlap_->planned(), !state_.overlap_is_stale);
  report.launched = overlap_->launched();
  report.has_abandoned_overlap = overlap_->is_abandoned();
  for (size_t index = 0; index < overlap_->planned(); ++index) {
    agreement.states.push_back(overlap_->is_stale(index) ? 1 : 0);
    if (agreement.states.back() != 0) report.ordinary = false;
  }
}

std::vector<Synchronizer::Report> Synchronizer::exchange_reports(Agreement& agreement,
                                                                 bool divide_by_active) {
  try {
    Report mine =
        refusing_on_error(*group_, [&] { return make_report(agreement, divide_by_active); });
    if (overlap_) report_launches(mine, agreement);
    const auto event = record_event("ddpffi:ddp_wait_for_peers");
    std::vector<Report> reports = all_gather(*group_, mine, kSyncLabel);
    require_equal(reports, &Report::identity,
                  "the ranks are syncing different DDP models; a rank whose backward does not "
                  "reach a model must sync it explicitly",
                  "model ");
    return reports;
  } catch (...) {
    // NCCL cannot take back the buckets that the peers may never launch.
    if (is_on_nccl() && overlap_->planned() > 0) group_->fail(current_error());
    throw;
  }
}

// The buckets go too, since a kernel that the abort has not ended may still write to them.
void Synchronizer::drop_overlap() {
  unbind_buckets();
  overlap_.reset();
  buckets_.clear();
  layout_hash_ = 0;
}

void Synchronizer::require_same_model(const std::vector<Report>& reports) {
  if (!are_alike(reports, &Report::model_hash)) {
    model_.compare_across(*group_, options_.broadcast_buffers, settings_of(options_));
  }
  require_equal(reports, &Report::hook, "the ranks registered different communication hooks",
                "hook kind ");

  const auto lost = std::ranges::max_element(reports, {}, &Report::lost_gradient);
  if (lost->lost_gradient < 0) return;
  const int64_t rank = lost - reports.begin();
  const Text text("on ", name_rank(rank), " a hook removed the gradient of ",
                  model_.parameters.all().at(lost->lost_gradient)->name,
                  " during backward, before it was averaged. An optimizer that steps there uses "
                  "each rank's own gradients: step after backward");
  throw SharedError(Error(DDP_ERROR_UNSUPPORTED, text, {rank}));
}

void Synchronizer::check_replicas(const std::vector<Report>& reports, Agreement& agreement) {
  const uint64_t leader_hash = reports[leader_].sample_hash;
  const ReplicaCheck::SyncInfo info{
      .sync = sync_count_,
      .leader = leader_,
      .took_sample = !agreement.out_of_inputs(),
      .has_new_parameters =
          leader_hash != 0 && std::ranges::any_of(reports, &Report::has_new_parameters),
      .arithmetic_differs = !are_alike(reports, &Report::arithmetic_hash)};
  const bool is_exact = std::ranges::all_of(reports, [&](const Report& each) {
    return each.out_of_inputs || each.sample_hash == leader_hash;
  });
  if (is_exact && !info.has_new_parameters) return;

  const ModelTensors& parameters = model_.parameters.all();
  if (const auto divergence = replicas_.compare(*group_, parameters, info)) {
    if (options_.on_divergence != DDP_DIVERGENCE_WARN) throw Error(*divergence);
    has_diverged_ = true;
    state_.pending_warning = divergence->what();
  } else if (info.arithmetic_differs && ++inexact_syncs_ >= kInexactSyncsPerBroadcast &&
             std::ranges::none_of(reports, &Report::keeps_graph)) {
    agreement.realigns_parameters = true;
    inexact_syncs_ = 0;
  }
  for (const auto& parameter : parameters) parameter->is_new = false;
}

void Synchronizer::compare_weights(const std::vector<Report>& reports, Agreement& agreement) {
  uint64_t weights_hash = 0;
  if (!are_alike(reports, &Report::weight)) {
    Hash hash;
    double total = 0;
    for (const Report& report : reports) {
      hash.add(std::bit_cast<uint64_t>(report.weight));
      total += report.weight;
    }
    weights_hash = hash.value();
    agreement.factor = reports[group_->rank()].weight * static_cast<double>(group_->size()) / total;
  }
  agreement.has_same_weights = std::exchange(weights_hash_, weights_hash) == weights_hash;
}

Synchronizer::Agreement Synchronizer::agree(Role role, bool divide_by_active) {
  Agreement agreement{role};
  const std::vector<Report> reports = exchange_reports(agreement, divide_by_active);
  if (std::ranges::any_of(reports, &Report::has_abandoned_overlap)) drop_overlap();
  require_same_model(reports);

  agreement.active_ranks = std::ranges::count(reports, false, &Report::out_of_inputs);
  if (agreement.active_ranks == 0) return agreement;
  agreement.divisor = std::ranges::any_of(reports, &Report::divide_by_active)
                          ? agreement.active_ranks
                          : group_->size();
  agreement.launched = std::ranges::max(reports, {}, &Report::launched).launched;
  agreement.saw_arrivals = std::ranges::any_of(reports, &Report::saw_arrivals);
  agreement.caches_alike = are_alike(reports, &Report::caches_hash);
  agreement.nccl_calls_alike = are_alike(reports, &Report::nccl_calls_hash) &&
                               std::ranges::none_of(reports, &Report::has_uncounted_calls);
  leader_ = std::ranges::find(reports, false, &Report::out_of_inputs) - reports.begin();
  ++sync_count_;
  const auto has_run_out = [](const Report& each) {
    return each.out_of_inputs && each.weight != 0;
  };
  if (std::ranges::any_of(reports, has_run_out)) has_uneven_steps_ = true;
  compare_weights(reports, agreement);
  check_replicas(reports, agreement);
  if (!std::ranges::all_of(reports, &Report::ordinary)) {
    combine(*group_, agreement.states, DDP_UINT8, DDP_BOR);
  }
  return agreement;
}

// Returns whether there are new buckets. They follow the order of declaration unless there is
// overlap and no runtime's hook, since such a hook may keep state under a bucket's index.
bool Synchronizer::update_layout(const Agreement& agreement) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool starts_over =
      agreement.parameters_hash != layout_hash_ || (follows_arrivals_ && state_.runtime_hook);
  if (starts_over) {
    follows_arrivals_ = false;
    lay_out_buckets(agreement.parameters_hash, reverse_order(parameters.size()));
  }
  if (follows_arrivals_ || !overlap_ || state_.runtime_hook || !agreement.saw_arrivals)
    return starts_over;
  follows_arrivals_ = true;
  lay_out_buckets(agreement.parameters_hash, state_.arrivals.agree_on_order(*group_, parameters));
  return true;
}

void Synchronizer::reduce_buckets(Agreement& agreement) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool out_of_inputs = agreement.out_of_inputs();
  bool has_mixed_kinds = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (agreement.kinds(index) != (ModelTensor::kDense | ModelTensor::kSparse)) continue;
    has_mixed_kinds = true;
    if (!out_of_inputs) parameters[index]->make_gradient_dense();
  }

  // Buckets that were reduced during backward, and whose results still hold.
  std::vector<Bucket*> reduced;
  const bool same_layout = agreement.parameters_hash == layout_hash_;
  if (same_layout) bind_buckets();
  if (overlap_) {
    const bool usable = same_layout && !has_mixed_kinds && agreement.divisor == group_->size() &&
                        overlap_->planned_with(state_.builtin_hook) && averages() &&
                        agreement.has_same_weights;
    overlap_->launch_up_to(agreement.launched, usable && !out_of_inputs);
    const auto finished = overlap_->finish(agreement.on_gpu);
    for (size_t index = 0; index < finished.size() && usable; ++index) {
      if (!agreement.is_stale(index)) reduced.push_back(finished[index]);
    }
  }
  if (update_layout(agreement)) reduced.clear();

  const auto is_dense = [&](const Bucket::Slot& slot) { return agreement.is_dense(slot); };
  std::vector<Bucket*> used;
  for (const auto& bucket : buckets_) {
    if (std::ranges::any_of(bucket->slots(), is_dense)) used.push_back(bucket.get());
  }
  for (Bucket* bucket : used) {
    const bool is_reduced = std::ranges::count(reduced, bucket) > 0;
    const auto event = is_reduced ? nullptr : bucket->record("ddpffi:ddp_bucket");
    if (!overlap_) bucket->allocate_storage(*group_);
    if (out_of_inputs && !is_reduced) fill_with_zeros(bucket->scratch());
    const Tensor flat = is_reduced || out_of_inputs ? bucket->scratch() : bucket->gather();
    if (!is_reduced) {
      if (!out_of_inputs && state_.builtin_hook != DDP_HOOK_NOOP)
        scale_values(flat, agreement.factor);
      run_hook(*bucket, flat, agreement, bucket == used.back());
    }
    if (agreement.takes_result()) bucket->write_gradients(flat, is_dense);
  }
  update_feedback(used, agreement);
  state_.arrivals.learn(parameters);
  // Weights that have just changed may do so again, and buckets sent early would then be sent
  // twice.
  if (!averages() || !agreement.has_same_weights) used.clear();
  if (overlap_)
    overlap_->plan(used, state_.builtin_hook, agreement.factor, agreement.nccl_calls_alike);
}

// A step with a NaN or an infinity is likely to be skipped, and its other gradients may be huge.
void Synchronizer::update_feedback(const std::vector<Bucket*>& used, const Agreement& agreement) {
  const auto is_spoiled = [](Bucket* bucket) { return bucket->feedback()->is_spoiled.load(); };
  if (averages() && quantized_bits(state_.builtin_hook) > 0 &&
      std::ranges::none_of(used, is_spoiled)) {
    for (Bucket* bucket : used) {
      bucket->keep_errors([&](const Bucket::Slot& slot) { return agreement.is_dense(slot); });
    }
    return;
  }
  for (const auto& bucket : buckets_) {
    if (!bucket->feedback()->last.empty()) bucket->forget_errors();
  }
}

// The runtime's hook runs here and not during backward, so that it is called once for each bucket,
// and its collectives on any group come in the same order on all ranks.
void Synchronizer::run_hook(Bucket& bucket, const Tensor& flat, Agreement& agreement,
                            bool is_last) {
  const auto hook = state_.runtime_hook;
  if (!hook) {
    if (!averages()) return;
    Averaging averaging(state_.builtin_hook, *group_, bucket, flat, agreement.divisor);
    if (!bucket.gpu()) return averaging.run(*group_);
    averaging.start(overlap_->group());
    agreement.on_gpu.push_back(averaging.finish());
    return;
  }
  const uint64_t failures_before = group_->refusal_count() + group_->mismatch_count();
  try {
    const auto shown = std::make_shared<GradBucket>(bucket, flat, is_last);
    (*hook)(shown);
    shown->settle();
  } catch (...) {
    const Error error = current_error();
    if (error.code() >= DDP_ERROR_TIMEOUT && error.code() <= DDP_ERROR_ABORTED) throw;
    if (group_->refusal_count() + group_->mismatch_count() == failures_before) {
      group_->refuse(concat("a communication hook failed: ", error.what()));
    }
    throw SharedError(error);
  }
  // If a peer's hook fails after its last collective, this barrier reports it within this sync.
  if (is_last) barrier(*group_, "the end of DDP's communication hooks");
}

void Synchronizer::reduce_sparse(const Agreement& agreement) {
  if (state_.builtin_hook == DDP_HOOK_NOOP) return;
  const ModelTensors& parameters = model_.parameters.all();
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (agreement.kinds(index) != ModelTensor::kSparse) continue;
    Request request(Op::kAllReduce);
    request.outputs.push_back(parameters[index]->sparse_gradient(
        agreement.states[index] >> 2, agreement.out_of_inputs() ? 0 : agreement.factor));
    request.reduce_op = DDP_AVG;
    request.divisor = agreement.divisor;
    request.label = kSyncLabel;
    group_->run(request);
    if (agreement.takes_result()) parameters[index]->set_gradient(request.outputs[0]);
  }
}

}  // namespace ddpffi
