// One sync: the ranks agree on what they have, and then reduce it.
#include "base/scope_exit.h"
#include "base/warning.h"
#include "control/agreement.h"
#include "ddp/exchange.h"
#include "ddp/reducer.h"

namespace ddpffi {

// What every rank tells the others first. In an ordinary step nothing more needs to be said.
struct Reducer::Report {
  uint64_t identity;
  uint64_t model_hash;
  uint64_t caches_hash;
  // 0 if the rank took no sample.
  uint64_t sample_hash;
  uint64_t nccl_calls_hash;
  uint32_t arithmetic_hash;
  // A parameter whose gradient arrived and has gone again, or -1.
  int32_t lost_gradient;
  uint32_t launched = 0;
  uint32_t hook;
  bool joined;
  bool divide_by_active;
  bool saw_arrivals;
  bool has_new_parameters = false;
  bool keeps_graph;
  // Every parameter has a dense gradient, and no launched bucket is stale.
  bool ordinary;
};

struct Reducer::Agreement {
  Role role;
  uint64_t parameters_hash = 0;
  int64_t active_ranks = 0;
  int64_t divisor = 0;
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

  bool joined() const { return role != Role::kTraining; }
  bool takes_result() const { return role != Role::kJoined; }
  uint8_t kinds(size_t index) const {
    return states[index] & (ModelTensor::kDense | ModelTensor::kSparse);
  }
  bool is_dense(const Bucket::Slot& slot) const {
    return (states[slot.parameter_index] & ModelTensor::kDense) != 0;
  }
  bool is_stale(size_t flight) const { return states[parameter_count + flight] != 0; }
};

void Reducer::sync() {
  const auto lock = lock_between_syncs();
  // A copy, because it may replace itself.
  if (const auto hook = presync_hook_) {
    require(!in_presync_hook_, "a model cannot be synced from inside its own presync hook");
    in_presync_hook_ = true;
    const ScopeExit done([&] { in_presync_hook_ = false; });
    try {
      hook();
    } catch (...) {
      abandon_backward();
      throw;
    }
  }
  synchronize(Role::kTraining, false);
}

void Reducer::join_step(bool divide_by_active) {
  const auto lock = lock_between_syncs();
  synchronize(Role::kListening, divide_by_active);
}

void Reducer::join(bool divide_by_active) {
  const auto lock = lock_between_syncs();
  while (synchronize(Role::kJoined, divide_by_active)) {
  }
  last_to_join_ = std::exchange(has_uneven_steps_, false) ? leader_ : -1;
  buffer_updates_.clear();
  note_buffer_updates();
  failing_on_error(*group_, [&] {
    broadcast_tensors(*group_, model_.parameters.all(), leader_, "DDP's join");
    if (options_.broadcast_buffers) model_.broadcast_buffers(*group_, leader_, "DDP's join");
  });
}

// Returns whether any rank was still training.
bool Reducer::synchronize(Role role, bool divide_by_active) {
  const auto event = record_event("ddpffi:ddp_sync", {sync_count_ + 1});
  bool any_trained = false;
  const auto exchange = [&] {
    Agreement agreement = agree(role, divide_by_active);
    any_trained = agreement.active_ranks > 0;
    if (!any_trained) {
      if (is_on_nccl()) overlap_->land(agreement.on_gpu);
      return wait_for_gpus(agreement.on_gpu);
    }
    reduce_buckets(agreement);
    reduce_sparse(agreement);
    if (options_.broadcast_buffers) {
      model_.broadcast_buffers(*group_, leader_, "DDP's broadcast of buffers",
                               agreement.caches_alike, &agreement.on_gpu, &buffer_updates_);
    }
    if (agreement.realigns_parameters) {
      broadcast_tensors(*group_, model_.parameters.all(), leader_, "DDP's broadcast of parameters",
                        &agreement.on_gpu);
    }
    wait_for_gpus(agreement.on_gpu);
    buffer_updates_.confirm();
    note_buffer_updates();
    const bool is_mean = group_->size() > 1 && builtin_hook_ != DDP_HOOK_NOOP;
    for (const auto& parameter : model_.parameters.all()) parameter->end_sync(is_mean);
  };
  try {
    // Buckets of ours may be due before those of an earlier model that has yet to sync.
    if (is_on_nccl()) make_way_in(0, order);
    synchronizing_ = true;
    syncing_thread_ = std::this_thread::get_id();
    const ScopeExit done([&] { synchronizing_ = false; });
    if (identity_ == 0) meet(std::shared_ptr(group_), false);
    failing_on_error(*group_, [&] { without_autograd(exchange); });
  } catch (...) {
    abandon_backward();
    throw;
  }
  arrivals_.start_afresh();
  backward_has_raised_ = false;
  update_unused_buffers();
  // Only now, so that a host which makes an error of it leaves no peer waiting.
  if (!untold_warning_.empty()) warn(DDP_WARNING_DIVERGENCE, std::exchange(untold_warning_, {}));
  return any_trained;
}

void Reducer::wait_for_gpus(const Works& works) {
  if (works.empty()) return;
  for (const auto& work : works) work->wait();
  // See GpuBackend::issue_if_agreed.
  barrier(*group_, "the end of DDP's sync");
}

bool Reducer::checks_replicas() const {
  if (options_.on_divergence == DDP_DIVERGENCE_IGNORE || has_parted_ || group_->size() == 1) {
    return false;
  }
  return options_.on_divergence != DDP_DIVERGENCE_DEFAULT || builtin_hook_ != DDP_HOOK_NOOP;
}

Reducer::Report Reducer::make_report(Agreement& agreement, bool divide_by_active) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool joined = agreement.joined();
  agreement.parameters_hash = model_.parameters_hash();
  agreement.parameter_count = parameters.size();
  Report report{.identity = identity_,
                .model_hash = agreement.parameters_hash +
                              (options_.broadcast_buffers ? 3 * model_.buffers_hash() : 0),
                .caches_hash = options_.broadcast_buffers ? model_.caches_hash() : 0,
                .sample_hash = checks_replicas() && !joined
                                   ? replicas_.take_sample(parameters, sync_count_ + 1)
                                   : 0,
                .nccl_calls_hash = arrivals_.nccl_calls_hash(parameters),
                .arithmetic_hash = static_cast<uint32_t>(arithmetic_hash()),
                .lost_gradient = -1,
                .hook = static_cast<uint32_t>(host_hook_ ? DDP_HOOK_NOOP + 1 : builtin_hook_),
                .joined = joined,
                .divide_by_active = divide_by_active,
                .saw_arrivals = arrivals_.any(),
                .keeps_graph = backward_keeps_graph(),
                .ordinary = true};
  for (const auto& parameter : parameters) {
    if (options_.checks_for_replaced && parameter->is_abandoned()) {
      fail(DDP_ERROR_INVALID_ARGUMENT, "only the reducer still holds the parameter ",
           parameter->name,
           ", so the model has replaced or removed it: tell DDP_rebind, or else each rank trains "
           "alone");
    }
    if (parameter->is_new) report.has_new_parameters = true;
    const uint8_t state = parameter->prepare_gradient(joined);
    if (state == ModelTensor::kNone && !joined && builtin_hook_ != DDP_HOOK_NOOP &&
        arrivals_.had_gradient(*parameter)) {
      report.lost_gradient = static_cast<int32_t>(agreement.states.size());
    }
    agreement.states.push_back(parameter->trained ? state : uint8_t{ModelTensor::kNone});
    if (parameter->trained && state != ModelTensor::kDense) report.ordinary = false;
  }
  if (joined || agreement.parameters_hash != layout_hash_) overlap_spoiled_ = true;
  return report;
}

void Reducer::report_flights(Report& report, Agreement& agreement) {
  // A peer that has launched more may be waiting for its GPU, and so never come to agree.
  if (is_on_nccl()) overlap_->launch_up_to(overlap_->planned(), !overlap_spoiled_);
  report.launched = overlap_->launched();
  for (size_t flight = 0; flight < overlap_->planned(); ++flight) {
    agreement.states.push_back(overlap_->is_stale(flight) ? 1 : 0);
    if (agreement.states.back() != 0) report.ordinary = false;
  }
}

namespace {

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

std::vector<Reducer::Report> Reducer::exchange_reports(Agreement& agreement,
                                                       bool divide_by_active) {
  try {
    Report mine =
        refusing_on_error(*group_, [&] { return make_report(agreement, divide_by_active); });
    if (overlap_) report_flights(mine, agreement);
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

void Reducer::require_same_model(const std::vector<Report>& reports) {
  if (!are_alike(reports, &Report::model_hash)) {
    model_.compare_across(*group_, options_.broadcast_buffers, settings());
  }
  require_equal(reports, &Report::hook, "the ranks registered different communication hooks",
                "hook kind ");

  const auto loser = std::ranges::max_element(reports, {}, &Report::lost_gradient);
  if (loser->lost_gradient < 0) return;
  const int64_t rank = loser - reports.begin();
  const Text text("on ", name_rank(rank), " a hook removed the gradient of ",
                  model_.parameters.all().at(loser->lost_gradient)->name,
                  " during backward, before it was averaged. An optimizer that steps there uses "
                  "each rank's own gradients: step after backward");
  throw SharedError(Error(DDP_ERROR_UNSUPPORTED, text, {rank}));
}

void Reducer::check_replicas(const std::vector<Report>& reports, Agreement& agreement) {
  const uint64_t leaders = reports[leader_].sample_hash;
  const ReplicaCheck::Occasion occasion{
      .sync = sync_count_,
      .leader = leader_,
      .took_sample = !agreement.joined(),
      .has_new_parameters =
          leaders != 0 && std::ranges::any_of(reports, &Report::has_new_parameters),
      .arithmetic_differs = !are_alike(reports, &Report::arithmetic_hash)};
  const bool is_exact = std::ranges::all_of(
      reports, [&](const Report& each) { return each.joined || each.sample_hash == leaders; });
  if (is_exact && !occasion.has_new_parameters) return;

  const ModelTensors& parameters = model_.parameters.all();
  if (const auto parting = replicas_.compare(*group_, parameters, occasion)) {
    if (options_.on_divergence != DDP_DIVERGENCE_WARN) throw Error(*parting);
    has_parted_ = true;
    untold_warning_ = parting->what();
  } else if (occasion.arithmetic_differs && ++inexact_syncs_ >= kInexactSyncsPerBroadcast &&
             std::ranges::none_of(reports, &Report::keeps_graph)) {
    agreement.realigns_parameters = true;
    inexact_syncs_ = 0;
  }
  for (const auto& parameter : parameters) parameter->is_new = false;
}

Reducer::Agreement Reducer::agree(Role role, bool divide_by_active) {
  Agreement agreement{role};
  const std::vector<Report> reports = exchange_reports(agreement, divide_by_active);
  require_same_model(reports);

  agreement.active_ranks = std::ranges::count(reports, false, &Report::joined);
  if (agreement.active_ranks == 0) return agreement;
  agreement.divisor = std::ranges::any_of(reports, &Report::divide_by_active)
                          ? agreement.active_ranks
                          : group_->size();
  agreement.launched = std::ranges::max(reports, {}, &Report::launched).launched;
  agreement.saw_arrivals = std::ranges::any_of(reports, &Report::saw_arrivals);
  agreement.caches_alike = are_alike(reports, &Report::caches_hash);
  agreement.nccl_calls_alike = are_alike(reports, &Report::nccl_calls_hash);
  leader_ = std::ranges::find(reports, false, &Report::joined) - reports.begin();
  ++sync_count_;
  if (agreement.active_ranks < group_->size()) has_uneven_steps_ = true;
  check_replicas(reports, agreement);
  if (!std::ranges::all_of(reports, &Report::ordinary)) {
    combine(*group_, agreement.states, DDP_UINT8, DDP_BOR);
  }
  return agreement;
}

// Returns whether there are new buckets. Only overlap gains from the order of arrival, and a host's
// hook may keep state under a bucket's index, so otherwise they follow the order of declaration.
bool Reducer::update_layout(const Agreement& agreement) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool starts_over =
      agreement.parameters_hash != layout_hash_ || (follows_arrivals_ && host_hook_);
  if (starts_over) {
    follows_arrivals_ = false;
    lay_out_buckets(agreement.parameters_hash, reverse_order(parameters.size()));
  }
  if (follows_arrivals_ || !overlap_ || host_hook_ || !agreement.saw_arrivals) return starts_over;
  lay_out_buckets(agreement.parameters_hash, arrivals_.agree_on_order(*group_, parameters));
  follows_arrivals_ = true;
  return true;
}

void Reducer::reduce_buckets(Agreement& agreement) {
  const ModelTensors& parameters = model_.parameters.all();
  const bool joined = agreement.joined();
  bool dense_meets_sparse = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (agreement.kinds(index) != (ModelTensor::kDense | ModelTensor::kSparse)) continue;
    dense_meets_sparse = true;
    if (!joined) parameters[index]->make_gradient_dense();
  }

  // Buckets that were reduced during backward, and whose results still hold.
  std::vector<Bucket*> reduced;
  const bool same_layout = agreement.parameters_hash == layout_hash_;
  if (same_layout) bind_buckets();
  if (overlap_) {
    const bool usable = same_layout && !dense_meets_sparse && agreement.divisor == group_->size() &&
                        overlap_->planned_with(builtin_hook_) && averages();
    overlap_->launch_up_to(agreement.launched, usable && !joined);
    const auto landed = overlap_->land(agreement.on_gpu);
    for (size_t flight = 0; flight < landed.size() && usable; ++flight) {
      if (!agreement.is_stale(flight)) reduced.push_back(landed[flight]);
    }
  }
  if (update_layout(agreement)) reduced.clear();

  std::vector<Bucket*> used;
  for (const auto& bucket : buckets_) {
    if (std::ranges::any_of(bucket->slots(),
                            [&](auto& slot) { return agreement.is_dense(slot); })) {
      used.push_back(bucket.get());
    }
  }
  for (Bucket* bucket : used) {
    const bool is_reduced = std::ranges::count(reduced, bucket) > 0;
    const auto event = is_reduced ? nullptr : bucket->record("ddpffi:ddp_bucket");
    if (!overlap_) bucket->find_home(*group_);
    if (joined && !is_reduced) fill_with_zeros(bucket->spare());
    const Tensor flat = is_reduced || joined ? bucket->spare() : bucket->gather();
    if (!is_reduced) run_hook(*bucket, flat, agreement, bucket == used.back());
    for (size_t slot = 0; slot < bucket->slots().size() && agreement.takes_result(); ++slot) {
      if (agreement.is_dense(bucket->slots()[slot])) bucket->hand_out(slot, flat);
    }
  }
  arrivals_.learn(parameters);
  if (!averages()) used.clear();
  if (overlap_) overlap_->plan(used, builtin_hook_, agreement.nccl_calls_alike);
}

// The host's hook runs here and not during backward, so it is called once for each bucket, and its
// collectives on any group come in one order on all ranks.
void Reducer::run_hook(Bucket& bucket, const Tensor& flat, Agreement& agreement, bool is_last) {
  const auto hook = host_hook_;
  if (!hook) {
    if (!averages()) return;
    Averaging averaging(builtin_hook_, flat, agreement.divisor);
    if (!bucket.gpu()) return averaging.run(*group_);
    averaging.start(overlap_->group());
    agreement.on_gpu.push_back(averaging.land());
    return;
  }
  const uint64_t upsets_before = group_->refusal_count() + group_->mismatch_count();
  try {
    const auto shown = std::make_shared<GradBucket>(bucket, flat, bucket.index(), is_last);
    (*hook)(shown);
    shown->settle();
  } catch (...) {
    const Error error = current_error();
    if (error.code() >= DDP_ERROR_TIMEOUT && error.code() <= DDP_ERROR_ABORTED) throw;
    if (group_->refusal_count() + group_->mismatch_count() == upsets_before) {
      group_->refuse(concat("a communication hook failed: ", error.what()));
    }
    throw SharedError(error);
  }
  // So that a peer whose hook fails after its last collective is heard within this sync.
  if (is_last) barrier(*group_, "the end of DDP's communication hooks");
}

void Reducer::reduce_sparse(const Agreement& agreement) {
  if (builtin_hook_ == DDP_HOOK_NOOP) return;
  const ModelTensors& parameters = model_.parameters.all();
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (agreement.kinds(index) != ModelTensor::kSparse) continue;
    Request request(Op::kAllReduce);
    request.outputs.push_back(
        parameters[index]->sparse_gradient(agreement.states[index] >> 2, agreement.joined()));
    request.reduce_op = DDP_AVG;
    request.divisor = agreement.divisor;
    request.label = kSyncLabel;
    group_->run(request);
    if (agreement.takes_result()) parameters[index]->set_gradient(request.outputs[0]);
  }
}

}  // namespace ddpffi
