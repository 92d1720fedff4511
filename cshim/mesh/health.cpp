#include "mesh/health.h"

#include <algorithm>

namespace ddpffi {

bool GonePeers::doom(const Ranks& needed) const {
  constexpr Millis kGrace{300};
  return std::ranges::any_of(peers_, [&](const auto& entry) {
    const auto& [rank, peer] = entry;
    return std::ranges::count(needed, rank) > 0 ||
           (peer.how != Departure::kLeft && Clock::now() - peer.when > kGrace);
  });
}

Error GonePeers::blame() const {
  const GonePeer& first = std::ranges::min_element(peers_, {}, [](const auto& entry) {
                            return std::pair(entry.second.how, entry.second.when);
                          })->second;
  if (first.how == Departure::kFailed) return first.cause;
  Ranks ranks;
  std::string message;
  for (const auto& [rank, peer] : peers_) {
    if (peer.how != first.how) continue;
    ranks.push_back(rank);
    if (ranks.size() <= 8) message += concat(message.empty() ? "" : "; ", peer.cause.what());
  }
  return {DDP_ERROR_PEER_LOST, message, ranks};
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

}  // namespace ddpffi
