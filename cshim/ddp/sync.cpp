#include "ddp/sync.h"

#include <set>

#include "ddp/buckets/taken_gradients.h"
#include "ddp/exchange.h"
#include "gpu/devices.h"
#include "group/create.h"

namespace ddpffi {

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
  buckets_ = Bucket::lay_out(model_.parameters.all(), order,
                             {.cap_bytes = options_.bucket_cap_bytes,
                              .shares_memory = is_on_shm(),
                              .may_pad = follows_arrivals_,
                              .gradient_as_bucket_view = options_.gradient_as_bucket_view});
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
    overlap_ = std::make_unique<Overlap>(own_group, state_.arrivals, state_.weight,
                                         state_.overlap_is_stale);
  }
  if (!gpu) return;
  listen_for_nccl_calls(state_.before_nccl_call);
  overlap_->connect_nccl(*gpu);
}

// The buckets go too, since a kernel that the abort has not ended may still write to them.
void Synchronizer::drop_overlap() {
  unbind_buckets();
  overlap_.reset();
  buckets_.clear();
  layout_hash_ = 0;
}

bool Synchronizer::run(Role role, bool divide_by_active) {
  if (role == Role::kTraining && state_.weight == 0) {
    role = Role::kReceiving;
    // The gradients that no other rank has would otherwise stay.
    for (const auto& parameter : model_.parameters.all()) parameter->remove_gradient();
  }
  Agreement agreement = agree(role, divide_by_active);
  if (agreement.active_ranks == 0) {
    if (overlap_ && overlap_->launches_before_agreeing()) overlap_->finish(agreement.on_gpu);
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

bool Synchronizer::starts_following_arrivals(const Agreement& agreement) const {
  return !follows_arrivals_ && overlap_ && !state_.runtime_hook && agreement.saw_arrivals;
}

// Buckets follow the order of declaration unless there is overlap and no runtime's hook, since such
// a hook may keep state under a bucket's index.
void Synchronizer::update_layout(const Agreement& agreement) {
  const ModelTensors& parameters = model_.parameters.all();
  if (agreement.parameters_hash != layout_hash_ || (follows_arrivals_ && state_.runtime_hook)) {
    follows_arrivals_ = false;
    lay_out_buckets(agreement.parameters_hash, reverse_order(parameters.size()));
  }
  if (!starts_following_arrivals(agreement)) return;
  follows_arrivals_ = true;
  lay_out_buckets(agreement.parameters_hash, state_.arrivals.agree_on_order(*group_, parameters));
}

// Returns the buckets that were reduced during backward, and whose results are final.
std::vector<Bucket*> Synchronizer::finish_overlap(Agreement& agreement, bool has_mixed_kinds) {
  const bool usable = agreement.parameters_hash == layout_hash_ &&
                      !starts_following_arrivals(agreement) && !has_mixed_kinds &&
                      agreement.divisor == group_->size() && averages() &&
                      overlap_->terms().hook == state_.builtin_hook && agreement.has_same_weights &&
                      !agreement.has_taken_invalid_gradients;
  overlap_->launch_up_to(agreement.launched, usable && !agreement.out_of_inputs());
  std::vector<Bucket*> reduced;
  std::vector<Overlap::Planned> stale;
  for (size_t index = 0; Overlap::Planned& finished : overlap_->finish(agreement.on_gpu)) {
    if (!agreement.is_stale(index++) && usable) {
      reduced.push_back(finished.bucket);
    } else {
      stale.push_back(std::move(finished));
    }
  }
  if (agreement.has_taken_gradients && !agreement.out_of_inputs() && !stale.empty()) {
    add_means_to_gradients(stale, agreement);
  }
  for (const auto& parameter : model_.parameters.all()) {
    put_back_gradient(*parameter, state_.arrivals);
  }
  return reduced;
}

void Synchronizer::add_means_to_gradients(const std::vector<Overlap::Planned>& finished,
                                          const Agreement& agreement) {
  std::set<const ModelTensor*> used;
  for (size_t index = 0; const auto& parameter : model_.parameters.all()) {
    if ((agreement.kinds(index++) & ModelTensor::kDense) != 0) used.insert(parameter.get());
  }
  for (const auto& [bucket, nccl_calls, parameters] : finished) {
    const Tensor& flat = bucket->scratch();
    if (flat.gpu()) cuda()->record_stream(flat);
    // It was divided by the last sync's weights, and only the active ranks will send it again.
    scale_values(flat, overlap_->terms().total_weight / agreement.active_weight);
    for (size_t index = 0; const Bucket::Slot& slot : bucket->slots()) {
      const auto parameter = parameters[index++].lock();
      if (!used.contains(parameter.get()) || parameter->form().count != slot.count) continue;
      add_mean_to_gradient(*parameter, part_of(flat, slot.offset, parameter->form().shape),
                           state_.arrivals);
    }
  }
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

  if (agreement.parameters_hash == layout_hash_) bind_buckets();
  const std::vector<Bucket*> reduced =
      overlap_ ? finish_overlap(agreement, has_mixed_kinds) : std::vector<Bucket*>();
  update_layout(agreement);

  const auto is_dense = [&](const Bucket::Slot& slot) { return agreement.is_dense(slot); };
  std::vector<Bucket*> used;
  for (const auto& bucket : buckets_) {
    if (std::ranges::any_of(bucket->slots(), is_dense)) used.push_back(bucket.get());
  }
  for (Bucket* bucket : used) {
    const bool is_reduced = std::ranges::count(reduced, bucket) > 0;
    const auto event = is_reduced ? nullptr : bucket->record("ddpffi:ddp_bucket");
    if (!overlap_) bucket->allocate_storage(*group_);
    const Dtype dtype =
        averages() ? Averaging::flat_dtype(state_.builtin_hook, *group_, *bucket) : bucket->dtype();
    const Tensor flat = is_reduced      ? bucket->scratch()
                        : out_of_inputs ? bucket->zeros(dtype)
                                        : bucket->gather(dtype);
    if (!is_reduced) run_hook(*bucket, flat, agreement, bucket == used.back());
    if (agreement.takes_result()) bucket->write_gradients(flat, is_dense);
  }
  update_feedback(used, agreement);
  state_.arrivals.learn(parameters);
  // Weights that have just changed may do so again, and buckets sent early would then be sent
  // twice.
  if (!averages() || !agreement.has_same_weights) used.clear();
  if (!overlap_) return;
  // Error feedback is kept for one all-reduce of a bucket, so it cannot build on an earlier one.
  const bool takes = options_.gradient_as_bucket_view && quantized_bits(state_.builtin_hook) == 0;
  overlap_->plan(
      used, parameters,
      {state_.builtin_hook, agreement.weight, agreement.total_weight, agreement.factor, takes},
      agreement.nccl_calls_alike);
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
  // Zeros need no pass to scale them.
  const double factor = agreement.out_of_inputs() ? 1 : agreement.factor;
  if (!hook) {
    if (!averages()) return;
    Averaging averaging(state_.builtin_hook, *group_, bucket, flat, factor, agreement.divisor);
    if (!bucket.gpu()) return averaging.run(*group_);
    averaging.start(overlap_->group());
    agreement.on_gpu.push_back(averaging.finish());
    return;
  }
  if (state_.builtin_hook != DDP_HOOK_NOOP) scale_values(flat, factor);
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
