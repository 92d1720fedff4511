#include "ddp/overlap.h"

namespace ddpffi {

Overlap::~Overlap() {
  // These belong to a backward that raised, and the peers may never launch them.
  if (!flights_.empty()) group_->abort();
  group_->remove_user();
}

void Overlap::plan(const std::vector<Bucket*>& buckets, DdpBuiltinHook hook) {
  plan_ = buckets;
  hook_ = hook;
  spoiled_ = false;
}

void Overlap::launch_full_buckets() {
  while (!spoiled_ && launched() < planned() && is_full(*plan_[launched()])) launch(true);
}

bool Overlap::is_full(const Bucket& bucket) const {
  // From the end, which is where backward arrives last.
  return std::all_of(bucket.slots().rbegin(), bucket.slots().rend(), [&](const Bucket::Slot& slot) {
    return arrivals_.is_complete(*slot.parameter);
  });
}

std::vector<Overlap::Version> Overlap::versions_of(const Bucket& bucket) const {
  std::vector<Version> versions;
  for (const Bucket::Slot& slot : bucket.slots()) {
    versions.emplace_back(slot.parameter->gradient_version(), arrivals_.count(*slot.parameter));
  }
  return versions;
}

void Overlap::launch(bool with_gradients) {
  Bucket& bucket = *plan_.at(launched());
  const auto event = bucket.record("ddpffi:ddp_start_bucket");
  if (!with_gradients) fill_with_zeros(bucket.spare());
  Flight flight{Averaging(hook_, with_gradients ? bucket.gather_into_spare() : bucket.spare(),
                          group_->size()),
                with_gradients ? versions_of(bucket) : std::vector<Version>()};
  // Once it has started it must be counted.
  flights_.reserve(planned());
  flight.averaging.start(*group_);
  flights_.push_back(std::move(flight));
}

bool Overlap::is_stale(size_t flight) const {
  return flight < launched() &&
         (spoiled_ || flights_[flight].versions != versions_of(*plan_[flight]));
}

std::vector<Bucket*> Overlap::catch_up(size_t count, bool with_gradients) {
  while (launched() < count) launch(with_gradients);
  for (size_t flight = 0; flight < launched(); ++flight) {
    const auto event = plan_[flight]->record("ddpffi:ddp_wait_for_bucket");
    flights_[flight].averaging.wait();
  }
  flights_.clear();
  std::vector<Bucket*> landed = std::exchange(plan_, {});
  landed.resize(count);
  return landed;
}

}  // namespace ddpffi
