#include "ddp/reducer.h"

#include "base/process.h"
#include "base/scope_exit.h"
#include "control/agreement.h"
#include "group/formation.h"

namespace ddpffi {
namespace {

constexpr const char* kSyncLabel = "DDP's sync of gradients";

using enum ModelTensor::GradientState;

template <class T>
Tensor as_bytes(std::span<T> items) {
  const auto size = static_cast<int64_t>(items.size_bytes());
  return plain_tensor(items.data(), DDP_UINT8, {&size, 1});
}

template <class T>
std::vector<T> all_gather(Group& group, T mine, const char* label) {
  std::vector<T> all(group.size());
  Request request(Op::kAllGatherIntoTensor);
  request.outputs.push_back(as_bytes(std::span(all)));
  request.inputs.push_back(as_bytes(std::span(&mine, 1)));
  request.label = label;
  group.run(request);
  return all;
}

}  // namespace

// What every rank tells the others first. In an ordinary step nothing more needs to be said.
struct Reducer::Report {
  uint64_t identity;
  uint64_t model_hash;
  uint32_t launched;
  uint8_t hook;
  bool joined;
  bool divide_by_active;
  // Every parameter has a dense gradient, and no launched bucket is stale.
  bool ordinary;
};

struct Reducer::Agreement {
  uint64_t parameters_hash = 0;
  int64_t active_ranks = 0;
  int64_t divisor = 0;
  size_t launched = 0;
  // A GradientState for each parameter, then whether each planned bucket is stale.
  std::vector<uint8_t> states;
  size_t parameter_count = 0;

  bool is_dense(const Bucket::Slot& slot) const {
    return (states[slot.parameter_index] & kDense) != 0;
  }
  bool is_stale(size_t flight) const { return states[parameter_count + flight] != 0; }
};

GradientListener::GradientListener()
    : order([] {
        static std::atomic<uint64_t> made{0};
        return ++made;
      }()) {}

std::shared_ptr<Reducer> Reducer::create(const std::shared_ptr<Group>& group,
                                         const NamedTensors& parameters,
                                         const NamedTensors& buffers,
                                         const ReducerOptions& options) {
  auto self = std::make_shared<Reducer>(group, options);
  try {
    self->rebind(parameters, buffers);
    require(!self->model_.parameters.all().empty(), "a model needs at least one parameter");
  } catch (const Error& error) {
    group->refuse(error.what());
    throw;
  }
  Model& model = self->model_;
  const bool moves_buffers = options.broadcast_buffers || options.broadcast_at_start;
  model.compare_across(*group, moves_buffers, self->settings());
  self->identity_ = all_gather(*group, self->order, "wrapping a DDP model")[0];
  if (options.broadcast_at_start) {
    broadcast_tensors(*group, model.parameters.all(), 0, "DDP's broadcast of parameters");
    broadcast_tensors(*group, model.buffers.all(), 0, "DDP's broadcast of buffers");
  }
  self->bind_buckets(model.parameters_hash());

  // On shm the reduction is work for the same cores, so starting it early gains nothing.
  const bool waits_on_others =
      !self->is_on_shm() ||
      std::ranges::any_of(self->buckets_, [](const auto& bucket) { return bucket->on_gpu(); });
  if (waits_on_others && self->buckets_.size() > 1 && group->size() > 1) {
    const auto own_group = split_group(*group, 0, 0, group->options());
    group->share_failure_with(own_group);
    self->overlap_ = std::make_unique<Overlap>(own_group);
  }
  return self;
}

Reducer::Reducer(std::shared_ptr<Group> group, const ReducerOptions& options)
    : group_(std::move(group)), options_(options), fork_generation_(fork_generation()) {
  group_->add_user();
}

Reducer::~Reducer() {
  overlap_.reset();
  group_->remove_user();
}

std::string Reducer::settings() const {
  return concat("buckets of ", options_.bucket_cap_bytes, " bytes",
                options_.broadcast_buffers ? "" : ", no broadcast of buffers",
                options_.broadcast_at_start ? "" : ", no broadcast at the start");
}

void Reducer::rebind(const NamedTensors& parameters, const NamedTensors& buffers) {
  const std::lock_guard lock(mutex_);
  require(!synchronizing_, "a model cannot be changed from inside a communication hook");
  for (const NamedTensor& parameter : parameters) {
    if (parameter.tensor) parameter.tensor->check_as_parameter(parameter.name);
  }
  if (!parameters.empty()) unbind_buckets();
  for (const NamedTensor& parameter : parameters) {
    const std::shared_ptr<ModelTensor> record = model_.parameters.bind(parameter);
    if (record && !std::exchange(record->is_parameter, true)) record->report_to(weak_from_this());
  }
  for (const NamedTensor& buffer : buffers) model_.buffers.bind(buffer);
}

void Reducer::set_hook(DdpBuiltinHook builtin, HostHook host) {
  const std::lock_guard lock(mutex_);
  builtin_hook_ = builtin;
  host_hook_ = host ? std::make_shared<HostHook>(std::move(host)) : nullptr;
  abandon_backward();
}

void Reducer::unbind_buckets() {
  if (!std::exchange(bound_, false)) return;
  abandon_backward();
  for (const auto& bucket : buckets_) bucket->unbind();
}

void Reducer::bind_buckets(uint64_t parameters_hash) {
  if (parameters_hash != layout_hash_) {
    unbind_buckets();
    buckets_ = Bucket::lay_out(model_.parameters.all(), options_.bucket_cap_bytes, is_on_shm());
    layout_hash_ = parameters_hash;
  }
  if (std::exchange(bound_, true)) return;
  for (const auto& bucket : buckets_) bucket->bind(model_.parameters.all());
}

std::unique_lock<std::recursive_mutex> Reducer::lock() {
  if (fork_generation() != fork_generation_) return {};
  return std::unique_lock(mutex_);
}

bool Reducer::on_gradient(ModelTensor& parameter) {
  if (!sync_enabled_ || synchronizing_) return false;
  if (parameter.bucket == nullptr) return true;
  if (!overlap_) {
    parameter.bucket->adopt(parameter.slot);
    return true;
  }
  try {
    overlap_->on_gradient(parameter);
  } catch (...) {
    // The end of backward meets the same failure, and can report it properly.
    overlap_->spoil();
  }
  return true;
}

void Reducer::abandon_backward() {
  if (overlap_) overlap_->spoil();
}

bool Reducer::finish_backward() {
  try {
    sync();
    return true;
  } catch (...) {
    const Error error = current_error();
    if (!on_failure_ || !on_failure_(error)) throw;
    return false;
  }
}

void Reducer::sync() {
  const std::lock_guard lock(mutex_);
  without_autograd([&] { synchronize(false, false); });
}

void Reducer::join(bool divide_by_active) {
  const std::lock_guard lock(mutex_);
  without_autograd([&] {
    while (synchronize(true, divide_by_active)) {
    }
  });
  broadcast_tensors(*group_, model_.parameters.all(), leader_, "DDP's join");
  if (options_.broadcast_buffers) {
    broadcast_tensors(*group_, model_.buffers.all(), leader_, "DDP's join");
  }
}

Reducer::Agreement Reducer::agree(bool joined, bool divide_by_active) {
  const ModelTensors& parameters = model_.parameters.all();
  Agreement agreement;
  agreement.parameters_hash = model_.parameters_hash();
  agreement.parameter_count = parameters.size();
  bool ordinary = true;
  for (const auto& parameter : parameters) {
    const uint8_t state = parameter->prepare_gradient(joined);
    agreement.states.push_back(parameter->trained ? state : uint8_t{kNone});
    ordinary = ordinary && (agreement.states.back() == kDense || !parameter->trained);
  }
  if (joined || agreement.parameters_hash != layout_hash_) abandon_backward();
  for (size_t flight = 0; overlap_ && flight < overlap_->planned(); ++flight) {
    agreement.states.push_back(overlap_->is_stale(flight) ? 1 : 0);
    ordinary = ordinary && agreement.states.back() == 0;
  }

  const Report mine{
      identity_,
      agreement.parameters_hash + (options_.broadcast_buffers ? 3 * model_.buffers_hash() : 0),
      static_cast<uint32_t>(overlap_ ? overlap_->launched() : 0),
      static_cast<uint8_t>(host_hook_ ? DDP_HOOK_NOOP + 1 : builtin_hook_),
      joined,
      divide_by_active,
      ordinary};
  const std::vector<Report> reports = all_gather(*group_, mine, kSyncLabel);
  const auto require_equal = [&](auto Report::* field, const char* opening, const char* what) {
    if (std::ranges::count(reports, mine.*field, field) == std::ssize(reports)) return;
    std::vector<std::string> texts;
    texts.reserve(reports.size());
    for (const Report& report : reports) texts.push_back(concat(what, uint64_t{report.*field}));
    throw disagreement_error(opening, "had", texts);
  };
  require_equal(&Report::identity,
                "the ranks are syncing different DDP models; a rank whose backward does not reach "
                "a model must sync it explicitly",
                "model ");
  if (std::ranges::count(reports, mine.model_hash, &Report::model_hash) != std::ssize(reports)) {
    model_.compare_across(*group_, options_.broadcast_buffers, settings());
  }
  require_equal(&Report::hook, "the ranks registered different communication hooks", "hook kind ");

  agreement.active_ranks = std::ranges::count(reports, false, &Report::joined);
  agreement.divisor = std::ranges::any_of(reports, &Report::divide_by_active)
                          ? agreement.active_ranks
                          : group_->size();
  agreement.launched = std::ranges::max(reports, {}, &Report::launched).launched;
  if (agreement.active_ranks == 0) return agreement;
  leader_ = std::ranges::find(reports, false, &Report::joined) - reports.begin();
  if (!std::ranges::all_of(reports, &Report::ordinary)) {
    Request request(Op::kAllReduce);
    request.outputs.push_back(as_bytes(std::span(agreement.states)));
    request.reduce_op = DDP_BOR;
    request.label = kSyncLabel;
    request.agreed = true;
    group_->run(request);
  }
  return agreement;
}

// Returns whether any rank was still training.
bool Reducer::synchronize(bool joined, bool divide_by_active) {
  require(!synchronizing_, "a model cannot be synced from inside its own sync");
  synchronizing_ = true;
  const ScopeExit done([&] { synchronizing_ = false; });
  const uint64_t refusals_before = group_->refusal_count();
  try {
    const Agreement agreement = agree(joined, divide_by_active);
    if (agreement.active_ranks == 0) return false;
    reduce_buckets(agreement, joined);
    reduce_sparse(agreement, joined);
    if (options_.broadcast_buffers) {
      broadcast_tensors(*group_, model_.buffers.all(), leader_, "DDP's broadcast of buffers");
    }
    return true;
  } catch (...) {
    abandon_backward();
    const Error error = current_error();
    if (error.code() == DDP_ERROR_MISMATCH) throw;
    // The peers are, or soon will be, waiting for this rank. Only a hook's calls are compared.
    const bool is_hooks_own =
        host_hook_ && (error.code() == DDP_ERROR_CALLBACK || error.code() < DDP_ERROR_MISMATCH);
    if (!is_hooks_own) throw group_->fail(error);
    if (group_->refusal_count() == refusals_before) {
      group_->refuse(concat("a communication hook failed: ", error.what()));
    }
    throw;
  }
}

void Reducer::reduce_buckets(const Agreement& agreement, bool joined) {
  const ModelTensors& parameters = model_.parameters.all();
  bool dense_meets_sparse = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if ((agreement.states[index] & (kDense | kSparse)) != (kDense | kSparse)) continue;
    dense_meets_sparse = true;
    if (!joined) parameters[index]->make_gradient_dense();
  }

  // Buckets that were reduced during backward, and whose results still hold.
  std::vector<Bucket*> reduced;
  const bool same_layout = agreement.parameters_hash == layout_hash_;
  const bool averages = !host_hook_ && builtin_hook_ != DDP_HOOK_NOOP;
  if (same_layout) bind_buckets(layout_hash_);
  if (overlap_) {
    const bool usable = same_layout && !dense_meets_sparse && agreement.divisor == group_->size() &&
                        overlap_->planned_with(builtin_hook_) && averages;
    const auto landed = overlap_->catch_up(agreement.launched, usable && !joined);
    for (size_t flight = 0; flight < landed.size() && usable; ++flight) {
      if (!agreement.is_stale(flight)) reduced.push_back(landed[flight]);
    }
  }
  bind_buckets(agreement.parameters_hash);

  std::vector<Bucket*> used;
  for (const auto& bucket : buckets_) {
    if (std::ranges::any_of(bucket->slots(),
                            [&](auto& slot) { return agreement.is_dense(slot); })) {
      used.push_back(bucket.get());
    }
  }
  for (auto place = buckets_.begin(); Bucket* bucket : used) {
    while (place->get() != bucket) ++place;
    const bool is_reduced = std::ranges::count(reduced, bucket) > 0;
    if (!overlap_) bucket->find_home(*group_);
    if (joined && !is_reduced) fill_with_zeros(bucket->spare());
    const Tensor flat = is_reduced || joined ? bucket->spare() : bucket->gather();
    if (!is_reduced)
      run_hook(*bucket, flat, agreement, place - buckets_.begin(), bucket == used.back());
    for (size_t slot = 0; slot < bucket->slots().size() && !joined; ++slot) {
      if (agreement.is_dense(bucket->slots()[slot])) bucket->hand_out(slot, flat);
    }
  }
  if (overlap_) overlap_->plan(averages ? used : std::vector<Bucket*>(), builtin_hook_);
}

// The host's hook runs here and not during backward, so it is called once for each bucket, and its
// collectives on any group come in one order on all ranks.
void Reducer::run_hook(Bucket& bucket, const Tensor& flat, const Agreement& agreement,
                       int64_t index, bool is_last) {
  if (const auto hook = host_hook_) {
    const auto shown = std::make_shared<GradBucket>(bucket, flat, index, is_last);
    (*hook)(shown);
    shown->settle();
  } else if (builtin_hook_ != DDP_HOOK_NOOP) {
    Averaging(builtin_hook_, flat, agreement.divisor).run(*group_);
  }
}

void Reducer::reduce_sparse(const Agreement& agreement, bool joined) {
  if (builtin_hook_ == DDP_HOOK_NOOP) return;
  const ModelTensors& parameters = model_.parameters.all();
  for (size_t index = 0; index < parameters.size(); ++index) {
    const uint8_t state = agreement.states[index];
    if ((state & (kDense | kSparse)) != kSparse) continue;
    Request request(Op::kAllReduce);
    request.outputs.push_back(parameters[index]->sparse_gradient(state >> 2, joined));
    request.reduce_op = DDP_AVG;
    request.divisor = agreement.divisor;
    request.label = kSyncLabel;
    group_->run(request);
    if (!joined) parameters[index]->set_gradient(request.outputs[0]);
  }
}

}  // namespace ddpffi
