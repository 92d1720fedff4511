// Whether a group still works, which peers have gone, and who is to blame.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/waiting.h"

namespace ddpffi {

// Ordered from most to least to blame. A rank that left after a failure probably did not cause it.
enum class Departure : uint8_t { kDied, kFailed, kLeft };

struct GonePeer {
  Departure how;
  // The steps that it is known to have taken. A peer that died may have taken more.
  int64_t steps;
  Error cause;
  Clock::time_point when = Clock::now();
};

// The peers that had gone at one moment.
struct GonePeers : std::map<int64_t, GonePeer> {
  // Whether any died or failed, rather than leaving in good order.
  bool any_lost() const;
  // The error for a call that the departures ended.
  Error blame() const;
};

// What the other ranks should report when `rank` gives up because of `error`.
Error cause_for_peers(const Error& error, int64_t rank);

class Health {
 public:
  // Whether the group has failed or any peer has gone. Cheap.
  bool troubled() const { return troubled_.load(std::memory_order_acquire); }

  // Only the first failure, and each peer's first departure, is kept. These return true for those.
  bool record_failure(const Error& error);
  bool record_departure(int64_t peer, const GonePeer& departure);

  std::optional<Error> failure() const;
  void throw_if_failed() const;
  GonePeers gone() const;

  // For a rank that has seen only a symptom, such as a closed Gloo socket. The links report the
  // cause at about the same time, so this waits up to `timeout` for a failure or a departure.
  std::optional<Error> await_cause(Millis timeout = 5 * kPollInterval) const;

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> troubled_{false};
  std::optional<Error> failure_;
  GonePeers gone_;
};

}  // namespace ddpffi
