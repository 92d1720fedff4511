#include "ddp/arrivals.h"

#include <numeric>

#include "base/hash.h"
#include "ddp/exchange.h"

namespace ddpffi {

void Arrivals::note(ModelTensor& parameter, Arrival arrival) {
  parameter.arrivals.count = count(parameter) + 1;
  parameter.arrivals.latest = ++clock_;
  parameter.arrivals.nccl_calls = nccl_calls_;
  if (arrival == Arrival::kGradient) parameter.arrivals.latest_gradient = clock_;
}

void Arrivals::learn(const ModelTensors& parameters) const {
  // Waiting in vain only delays a bucket, whereas starting too soon reduces it twice.
  constexpr int kMaxShortfalls = 4;
  if (!any()) return;
  for (const auto& parameter : parameters) {
    auto& record = parameter->arrivals;
    if (count(*parameter) < record.expected && ++record.shortfalls < kMaxShortfalls) continue;
    record.expected = count(*parameter);
    record.shortfalls = 0;
  }
}

uint64_t Arrivals::nccl_calls_hash(const ModelTensors& parameters) const {
  if (nccl_calls_ == 0) return 0;
  Hash hash;
  for (const auto& parameter : parameters) hash.add(nccl_calls_before(*parameter));
  return hash.value();
}

std::vector<size_t> Arrivals::agree_on_order(Group& group, const ModelTensors& parameters) const {
  std::vector<int64_t> places;
  for (const auto& parameter : parameters) {
    places.push_back(std::max<int64_t>(parameter->arrivals.latest - start_, 0));
  }
  combine(group, places, DDP_INT64, DDP_MAX);
  std::vector<size_t> order = reverse_order(parameters.size());
  std::ranges::sort(order, {}, [&](size_t index) {
    return std::pair(places[index] > 0 ? places[index] : INT64_MAX, order.size() - index);
  });
  return order;
}

std::vector<size_t> reverse_order(size_t count) {
  std::vector<size_t> order(count);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

}  // namespace ddpffi
