// A chain of waits, from one rank to those at its end. Its ranks are numbered as in the whole job.
#pragma once

#include <algorithm>

#include "base/text.h"

namespace ddpffi {

// One rank's wait.
struct WaitEdge {
  // What is known of the ranks that it waits for.
  enum Cause : uint8_t {
    kUnknown,
    kUnderWay,
    kAnySender,
    kSilent,
    kSilentOrLate,
    // From here on, the wait cannot end until each of them makes another call.
    kNotCalled,
    kNotSent,
    kNotReceived,
  };

  bool operator==(const WaitEdge&) const = default;
  auto fields() { return std::tie(rank, call, blocks, cause, awaited); }
  bool awaits(int64_t other) const { return std::ranges::count(awaited, other) > 0; }

  int64_t rank = 0;
  std::string call;
  // Whether a thread of the rank's runtime is blocked in this wait.
  bool blocks = true;
  Cause cause = kUnknown;
  Ranks awaited{};
};

class WaitChain {
 public:
  WaitChain() = default;
  // `rest` is the chain of a rank that `first` waits for. It is cut where a rank would repeat.
  explicit WaitChain(WaitEdge first, const WaitChain& rest = {});
  auto fields() { return std::tie(edges_); }

  bool operator==(const WaitChain&) const = default;
  bool empty() const { return edges_.empty(); }
  const WaitEdge& first() const { return edges_.front(); }
  // The ranks that wait for each other for good, in that order, or none.
  Ranks deadlock() const;
  // The ranks that hold up the whole chain: those of the deadlock, or else the last ones awaited.
  Ranks ends() const;

  // "rank 1, which waits in recv ... for rank 2, which has not sent it"
  std::string describe_awaited() const;
  // What follows the names of `named`, which are some of those that the first edge waits for.
  std::string describe_after(const Ranks& named) const;

 private:
  std::vector<WaitEdge> edges_;
};

}  // namespace ddpffi
