#include "ddp/overlap.h"

namespace ddpffi {

Overlap::~Overlap() {
  // These belong to a backward that raised, and the peers may never launch them.
  if (!flights_.empty()) group_->abort();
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

void Overlap::plan(const std::vector<Bucket*>& buckets, DdpBuiltinHook hook, bool came_alike) {
  for (Bucket* bucket : buckets) {
    plan_.push_back({bucket, came_alike ? nccl_calls_before(*bucket) : INT64_MAX});
  }
  hook_ = hook;
  streams_.clear();
  spoiled_ = false;
}

int64_t Overlap::nccl_calls_before(const Bucket& bucket) const {
  int64_t calls = 0;
  for (const Bucket::Slot& slot : bucket.slots()) {
    calls = std::max(calls, arrivals_.nccl_calls_before(*slot.parameter));
  }
  return calls;
}

bool Overlap::next_is_due() const {
  return launched() < planned() && plan_[launched()].nccl_calls_before <= arrivals_.nccl_calls();
}

void Overlap::on_arrival(const Bucket& bucket) {
  if (const auto gpu = bucket.gpu()) {
    const Stream stream = cuda()->current_stream(*gpu);
    if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
  }
  while (!spoiled_ && next_is_due() && is_full(*plan_[launched()].bucket)) launch(true);
}

void Overlap::launch_due_buckets() {
  while (next_is_due()) launch(!spoiled_);
}

void Overlap::launch_up_to(size_t count, bool with_gradients) {
  while (launched() < count) launch(with_gradients);
}

bool Overlap::is_full(const Bucket& bucket) const {
  // From the end, which is where backward arrives last.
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

void Overlap::launch(bool with_gradients) {
  Bucket& bucket = *plan_.at(launched()).bucket;
  const auto event = bucket.record("ddpffi:ddp_start_bucket");
  for (const Stream stream : streams_) {
    const Stream current = cuda()->current_stream(stream.device);
    if (stream != current) cuda()->record(stream)->precede(current);
  }
  if (!with_gradients) fill_with_zeros(bucket.spare());
  auto versions = with_gradients ? bucket.snapshot_into_spare() : Versions();
  Flight flight{Averaging(hook_, bucket.spare(), group_->size()), std::move(versions),
                with_gradients ? arrival_counts(bucket) : std::vector<int>()};
  // Once it has started it must be counted.
  flights_.reserve(planned());
  flight.averaging.start(*group_);
  flights_.push_back(std::move(flight));
}

bool Overlap::is_stale(size_t flight) const {
  if (flight >= launched()) return false;
  const Bucket& bucket = *plan_[flight].bucket;
  return spoiled_ || flights_[flight].arrival_counts != arrival_counts(bucket) ||
         !std::ranges::equal(
             flights_[flight].versions, bucket.slots(), {}, {},
             [](const Bucket::Slot& slot) { return slot.parameter->gradient_version(); });
}

std::vector<Bucket*> Overlap::land(Works& on_gpu) {
  std::vector<Bucket*> landed;
  for (size_t flight = 0; flight < launched(); ++flight) {
    const Bucket& bucket = *landed.emplace_back(plan_[flight].bucket);
    const auto event = bucket.record("ddpffi:ddp_wait_for_bucket");
    const auto work = flights_[flight].averaging.land();
    if (bucket.gpu()) on_gpu.push_back(work);
  }
  flights_.clear();
  plan_.clear();
  return landed;
}

}  // namespace ddpffi
