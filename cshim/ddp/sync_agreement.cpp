// The first part of a sync, in which the ranks compare their states and decide what to reduce.
#include <bit>

#include "base/hash.h"
#include "ddp/buckets/taken_gradients.h"
#include "ddp/exchange.h"
#include "ddp/sync.h"

namespace ddpffi {
namespace {

std::string settings_of(const ReducerOptions& options) {
  constexpr std::array kOnDivergence{"", ", a warning on divergence", ", an error on divergence",
                                     ", no check for divergence"};
  return concat("buckets of ", options.bucket_cap_bytes, " bytes",
                options.broadcast_buffers ? "" : ", no broadcast of buffers",
                options.broadcast_at_start ? "" : ", no broadcast at the start",
                options.gradient_as_bucket_view ? ", gradient_as_bucket_view" : "",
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
  bool has_taken_gradients = false;
  bool has_taken_invalid_gradients = false;
  // Every parameter has a dense gradient, and no launched bucket is stale.
  bool ordinary;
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
    uint8_t state = parameter->prepare_gradient(out_of_inputs);
    if (has_taken_gradient(*parameter, state_.arrivals)) state |= ModelTensor::kDense;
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
  if (overlap_->launches_before_agreeing()) {
    overlap_->launch_up_to(overlap_->planned(), !state_.overlap_is_stale);
  }
  report.launched = overlap_->launched();
  report.has_abandoned_overlap = overlap_->is_abandoned();
  report.has_taken_gradients = overlap_->has_taken_gradients();
  report.has_taken_invalid_gradients = overlap_->has_taken_invalid_gradients();
  for (size_t index = 0; index < overlap_->planned(); ++index) {
    const bool zeros_are_final = agreement.out_of_inputs() && overlap_->has_sent_zeros(index);
    agreement.states.push_back(!zeros_are_final && overlap_->is_stale(index) ? 1 : 0);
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

void Synchronizer::check_taken_gradients(const std::vector<Report>& reports, Agreement& agreement) {
  agreement.has_taken_gradients = std::ranges::any_of(reports, &Report::has_taken_gradients);
  agreement.has_taken_invalid_gradients =
      std::ranges::any_of(reports, &Report::has_taken_invalid_gradients);
  const bool is_abandoned = std::ranges::any_of(reports, &Report::has_abandoned_overlap);
  if (!agreement.has_taken_gradients || !(agreement.has_taken_invalid_gradients || is_abandoned)) {
    return;
  }
  const Text text(
      "this step's gradients are lost, because their buckets cannot be used and "
      "gradient_as_bucket_view keeps no other copy. The usual causes are an earlier backward that "
      "raised on only some ranks, a weight that changed during backward, and an NCCL call at a new "
      "place in a nested backward. Zero the gradients and repeat the step, or turn that option "
      "off");
  throw SharedError(Error(DDP_ERROR_UNSUPPORTED, text));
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
  Hash hash;
  for (const Report& report : reports) {
    hash.add(std::bit_cast<uint64_t>(report.weight));
    agreement.total_weight += report.weight;
    if (!report.out_of_inputs) agreement.active_weight += report.weight;
  }
  const double own = agreement.weight = reports[group_->rank()].weight;
  const bool are_equal = are_alike(reports, &Report::weight);
  if (!are_equal) {
    agreement.factor = own * static_cast<double>(group_->size()) / agreement.total_weight;
  }
  // With gradient_as_bucket_view even an equal change counts, since each rank then sent zeros.
  const bool is_plain_mean = are_equal && (!options_.gradient_as_bucket_view || own == 1);
  const uint64_t weights_hash = is_plain_mean ? 0 : hash.value();
  agreement.has_same_weights = std::exchange(weights_hash_, weights_hash) == weights_hash;
}

Synchronizer::Agreement Synchronizer::agree(Role role, bool divide_by_active) {
  Agreement agreement{role};
  const std::vector<Report> reports = exchange_reports(agreement, divide_by_active);
  if (std::ranges::any_of(reports, &Report::has_abandoned_overlap)) drop_overlap();
  require_same_model(reports);
  check_taken_gradients(reports, agreement);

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

}  // namespace ddpffi
