#include "ddp/buckets/overlap.h"

#include "ddp/buckets/taken_gradients.h"

namespace ddpffi {

Overlap::~Overlap() {
  // Launches that remain belong to a backward that raised, and the peers may never match them.
  if (!launches_.empty()) group_->abort();
  group_->remove_user();
}

void Overlap::connect_nccl(int32_t gpu) {
  if (is_on_nccl_ || !group_->options().uses_nccl()) return;
  Request request(Op::kAllReduce);
  request.outputs.push_back(empty_like(plain_tensor(nullptr, DDP_UINT8, {}, gpu)));
  request.label = "connecting DDP to NCCL";
  group_->run(request);
  is_on_nccl_ = true;
}

void Overlap::abandon() {
  if (is_on_nccl_ && planned() > 0) group_->abort();
}

bool Overlap::is_abandoned() const {
  const auto failure = group_->team().health().failure();
  return is_on_nccl_ && failure && failure->code() == DDP_ERROR_ABORTED;
}

void Overlap::plan(const std::vector<Bucket*>& buckets, const ModelTensors& parameters,
                   const Terms& terms, bool nccl_calls_alike) {
  for (Bucket* bucket : buckets) {
    Planned& planned = plan_.emplace_back(Planned{bucket, nccl_calls_alike ? 0 : INT64_MAX});
    for (const Bucket::Slot& slot : bucket->slots()) {
      planned.nccl_calls_before =
          std::max(planned.nccl_calls_before, arrivals_.nccl_calls_before(*slot.parameter));
      if (terms.takes_gradients) planned.parameters.push_back(parameters[slot.parameter_index]);
    }
  }
  terms_ = terms;
  streams_.clear();
  all_stale_ = defers_to_sync_ = false;
}

void Overlap::defer_to_sync() {
  if (!std::exchange(defers_to_sync_, true) && launched() > 0) all_stale_ = true;
}

bool Overlap::may_send_early() const { return !all_stale_ && !defers_to_sync_; }

bool Overlap::next_is_due() const {
  return launched() < planned() && plan_[launched()].nccl_calls_before <= arrivals_.nccl_calls();
}

void Overlap::on_arrival(const Bucket& bucket) {
  if (const auto gpu = bucket.gpu()) {
    const Stream stream = cuda()->current_stream(*gpu);
    if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
  }
  while (may_send_early() && next_is_due() && is_full(*plan_[launched()].bucket) && launch(true)) {
  }
}

void Overlap::launch_due_buckets() {
  while (next_is_due() && launch(may_send_early())) {
  }
}

void Overlap::launch_up_to(size_t count, bool with_gradients) {
  while (launched() < count && launch(with_gradients)) {
  }
}

bool Overlap::is_full(const Bucket& bucket) const {
  // Search from the end, since those gradients arrive last.
  return std::all_of(bucket.slots().rbegin(), bucket.slots().rend(), [&](const Bucket::Slot& slot) {
    return arrivals_.is_complete(*slot.parameter);
  });
}

std::vector<int> Overlap::arrival_counts(const Bucket& bucket) const {
  std::vector<int> counts;
  counts.reserve(bucket.slots().size());
  for (const Bucket::Slot& slot : bucket.slots())
    counts.push_back(arrivals_.count(*slot.parameter));
  return counts;
}

bool Overlap::launch(bool with_gradients) {
  if (is_abandoned()) return false;
  try {
    start_next(with_gradients);
    return true;
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_ABORTED && is_abandoned()) return false;
    throw;
  }
}

void Overlap::start_next(bool with_gradients) {
  Bucket& bucket = *plan_.at(launched()).bucket;
  const auto event = bucket.record("ddpffi:ddp_start_bucket");
  for (const Stream stream : streams_) {
    const Stream current = cuda()->current_stream(stream.device);
    if (stream != current) cuda()->record(stream)->precede(current);
  }
  const Dtype dtype = Averaging::flat_dtype(terms_.hook, *group_, bucket);
  Versions versions;
  const bool had_dropped_gradients = has_dropped_gradients_;
  if (with_gradients && !terms_.takes_gradients) {
    versions = bucket.snapshot(dtype);
  } else if (with_gradients && weight_ == terms_.weight && terms_.weight != 0) {
    for (ModelTensor* parameter : bucket.gather_in_scratch(dtype)) {
      taking_epochs_.insert(arrivals_.epoch());
      // Until the launch has succeeded.
      has_dropped_gradients_ = true;
      take_gradient(*parameter, arrivals_);
    }
    for (const auto& slot : bucket.slots()) versions.push_back(slot.parameter->gradient_version());
  } else {
    bucket.zeros(dtype);
  }
  std::vector<int> counts = versions.empty() ? std::vector<int>() : arrival_counts(bucket);
  Launch started{
      Averaging(terms_.hook, *group_, bucket, bucket.scratch(), terms_.factor, group_->size()),
      std::move(versions), std::move(counts)};
  // Reserve first, so that recording the launch cannot throw once it has started.
  launches_.reserve(planned());
  started.averaging.start(*group_);
  launches_.push_back(std::move(started));
  has_dropped_gradients_ = had_dropped_gradients;
}

bool Overlap::is_stale(size_t index) const {
  if (index >= launched()) return false;
  const Bucket& bucket = *plan_[index].bucket;
  return all_stale_ || launches_[index].arrival_counts != arrival_counts(bucket) ||
         !std::ranges::equal(
             launches_[index].versions, bucket.slots(), {}, {},
             [](const Bucket::Slot& slot) { return slot.parameter->gradient_version(); });
}

bool Overlap::has_sent_zeros(size_t index) const {
  return index < launched() && launches_[index].versions.empty();
}

bool Overlap::has_taken_invalid_gradients() const {
  return std::ranges::any_of(taking_epochs_, [&](int64_t epoch) {
    return epoch != arrivals_.epoch() || weight_ != terms_.weight || has_dropped_gradients_;
  });
}

std::vector<Overlap::Planned> Overlap::finish(Works& on_gpu) {
  for (size_t index = 0; index < launched(); ++index) {
    const Bucket& bucket = *plan_[index].bucket;
    const auto event = bucket.record("ddpffi:ddp_wait_for_bucket");
    const auto work = launches_[index].averaging.finish();
    if (bucket.gpu()) on_gpu.push_back(work);
  }
  plan_.resize(launched());
  launches_.clear();
  taking_epochs_.clear();
  has_dropped_gradients_ = false;
  return std::exchange(plan_, {});
}

}  // namespace ddpffi
