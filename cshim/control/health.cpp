#include "control/health.h"

#include <algorithm>

#include "base/poll.h"

namespace ddpffi {

bool GonePeers::any_lost() const {
  return std::ranges::any_of(
      *this, [](const auto& entry) { return entry.second.how != Departure::kLeft; });
}

Error GonePeers::blame() const {
  const auto passes_on = [](const auto& entry) {
    return entry.second.how == Departure::kFailed ||
           entry.second.cause.ranks() != Ranks{entry.first};
  };
  const auto& earliest = *std::ranges::min_element(*this, {}, [&](const auto& entry) {
    return std::tuple(entry.second.how, !passes_on(entry), entry.second.when);
  });
  const GonePeer& first = earliest.second;
  if (passes_on(earliest)) return first.cause;
  Ranks ranks;
  Text text;
  for (const auto& [rank, peer] : *this) {
    if (peer.how != first.how) continue;
    ranks.push_back(rank);
    if (ranks.size() <= 8) text.add(Text(text.empty() ? "" : "; ", peer.cause.text()));
  }
  return {DDP_ERROR_PEER_LOST, text, ranks};
}

Error cause_for_peers(const Error& error, int64_t rank) {
  const DdpErrorCode code = error.code();
  if (code == DDP_ERROR_TIMEOUT || code == DDP_ERROR_PEER_LOST) return error;
  if (code == DDP_ERROR_ABORTED && !error.ranks().empty()) return error.as_bystander();
  return Error({.code = DDP_ERROR_ABORTED,
                .text = {name_rank(rank), " aborted the group: ", error.text()},
                .ranks = {rank},
                .operation = error.fields().operation,
                .is_bystander = true});
}

bool Health::record_failure(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failure_) return false;
  failure_ = error;
  troubled_ = true;
  return true;
}

bool Health::record_departure(int64_t peer, const GonePeer& departure) {
  const std::lock_guard lock(mutex_);
  const bool is_first = gone_.try_emplace(peer, departure).second;
  troubled_ = true;
  return is_first;
}

std::optional<Error> Health::failure() const {
  if (!troubled()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Health::throw_if_failed() const {
  if (const auto error = failure()) throw Error(*error);
}

GonePeers Health::gone() const {
  if (!troubled()) return {};
  const std::lock_guard lock(mutex_);
  return gone_;
}

std::optional<Error> Health::await_cause(Millis timeout) const {
  poll_until(timeout, [&] { return failure() || gone().any_lost(); }, Backoff(Millis(2)));
  if (auto error = failure()) return error;
  const GonePeers peers = gone();
  return peers.empty() ? std::nullopt : std::optional(peers.blame());
}

}  // namespace ddpffi
