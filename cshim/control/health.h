// Whether a group still works, which peers have gone, and who is to blame.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "base/waiting.h"

namespace ddpffi {

// In order of blame: a rank that left after a failure was probably not its cause.
enum class Departure : uint8_t { kDied, kFailed, kLeft };

struct GonePeer {
  Departure how;
  Error cause;
  Clock::time_point when;
};

// The peers that had gone at one moment.
class GonePeers {
 public:
  explicit GonePeers(std::map<int64_t, GonePeer> peers = {}) : peers_(std::move(peers)) {}

  bool empty() const { return peers_.empty(); }
  bool contains(int64_t rank) const { return peers_.contains(rank); }
  // Whether a wait for `needed` is in vain. A rank that died dooms every wait, but only after a
  // moment: it may have finished the call, while the others' last messages are still on their way.
  bool doom(const Ranks& needed) const;
  // Whether any died or failed, rather than leaving in good order.
  bool any_lost() const;
  // The error for a call that the departures ended.
  Error blame() const;

 private:
  std::map<int64_t, GonePeer> peers_;
};

// What the other ranks should report when `rank` gives up because of `error`.
Error cause_for_peers(const Error& error, int64_t rank);

class Health {
 public:
  // Whether the group has failed or any peer has gone. Cheap.
  bool troubled() const { return troubled_.load(std::memory_order_acquire); }

  // The first failure stays. Returns whether this was it.
  bool record_failure(const Error& error);
  std::optional<Error> failure() const;
  void throw_if_failed() const;

  // The first departure of each peer stays.
  void record_departure(int64_t peer, Departure how, const Error& cause);
  GonePeers gone() const;

  // For the start of a call that needs every peer: one that has gone can finish nothing.
  void throw_if_troubled() const {
    if (!troubled()) return;
    throw_if_failed();
    throw gone().blame();
  }

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> troubled_{false};
  std::optional<Error> failure_;
  std::map<int64_t, GonePeer> gone_;
};

// For when some other connection has broken: the mesh hears whose, and why, at about the same time.
// Waits a moment for that.
std::optional<Error> await_cause(const Health& health);

}  // namespace ddpffi
