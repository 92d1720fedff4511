#include "control/health.h"

#include <algorithm>
#include <thread>

namespace ddpffi {

bool GonePeers::doom(const Ranks& needed) const {
  constexpr Millis kGrace{400};
  return std::ranges::any_of(peers_, [&](const auto& entry) {
    const auto& [rank, peer] = entry;
    return std::ranges::count(needed, rank) > 0 ||
           (peer.how != Departure::kLeft && Clock::now() - peer.when > kGrace);
  });
}

bool GonePeers::any_lost() const {
  return std::ranges::any_of(
      peers_, [](const auto& entry) { return entry.second.how != Departure::kLeft; });
}

Error GonePeers::blame() const {
  const auto passes_on = [](const auto& entry) {
    return entry.second.how == Departure::kFailed ||
           entry.second.cause.ranks() != Ranks{entry.first};
  };
  const auto& earliest = *std::ranges::min_element(peers_, {}, [&](const auto& entry) {
    return std::tuple(entry.second.how, !passes_on(entry), entry.second.when);
  });
  const GonePeer& first = earliest.second;
  if (passes_on(earliest)) return first.cause;
  Ranks ranks;
  std::string message;
  for (const auto& [rank, peer] : peers_) {
    if (peer.how != first.how) continue;
    ranks.push_back(rank);
    if (ranks.size() <= 8) message += concat(message.empty() ? "" : "; ", peer.cause.what());
  }
  return {DDP_ERROR_PEER_LOST, message, ranks};
}

Error cause_for_peers(const Error& error, int64_t rank) {
  const DdpErrorCode code = error.code();
  if (code == DDP_ERROR_TIMEOUT || code == DDP_ERROR_PEER_LOST ||
      (code == DDP_ERROR_ABORTED && !error.ranks().empty())) {
    return error;
  }
  return {DDP_ERROR_ABORTED, concat("rank ", rank, " aborted the group: ", error.what()), {rank}};
}

bool Health::record_failure(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failure_) return false;
  failure_ = error;
  troubled_ = true;
  return true;
}

std::optional<Error> Health::failure() const {
  if (!troubled()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Health::throw_if_failed() const {
  if (const auto error = failure()) throw Error(*error);
}

void Health::record_departure(int64_t peer, Departure how, const Error& cause) {
  const std::lock_guard lock(mutex_);
  gone_.try_emplace(peer, GonePeer{how, cause, Clock::now()});
  troubled_ = true;
}

GonePeers Health::gone() const {
  if (!troubled()) return GonePeers();
  const std::lock_guard lock(mutex_);
  return GonePeers(gone_);
}

std::optional<Error> await_cause(const Health& health) {
  for (Deadline deadline(5 * kPollInterval); !health.troubled() && !deadline.expired();) {
    std::this_thread::sleep_for(Millis(2));
  }
  if (auto failure = health.failure()) return failure;
  const GonePeers gone = health.gone();
  return gone.empty() ? std::nullopt : std::optional(gone.blame());
}

}  // namespace ddpffi
