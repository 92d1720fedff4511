// A chain of waits, from one rank to those at its end. Its ranks are numbered as in the whole job.
#pragma once

#include "base/wire.h"

namespace ddpffi {

// One rank's wait.
struct Hop {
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

  bool operator==(const Hop&) const = default;

  int64_t rank = 0;
  std::string call;
  // Whether the rank's own thread stands still meanwhile.
  bool blocks = true;
  Cause cause = kUnknown;
  Ranks awaited{};
};

class Trail {
 public:
  Trail() = default;
  // `rest` is the trail of a rank that `first` waits for. It is cut where it comes round again.
  explicit Trail(Hop first, const Trail& rest = {});
  explicit Trail(Reader& in);
  void pack(Writer& out) const;

  bool operator==(const Trail&) const = default;
  bool empty() const { return hops_.empty(); }
  const Hop& first() const { return hops_.front(); }
  // The ranks that wait for each other for good, in that order, or none.
  Ranks deadlock() const;
  // Those who hold up the rest.
  Ranks ends() const;

  // "rank 1, which waits in recv ... for rank 2, which has not sent it"
  std::string describe_awaited() const;
  // What follows the names of `named`, which are some of those that the first hop waits for.
  std::string describe_after(const Ranks& named) const;

 private:
  std::vector<Hop> hops_;
};

}  // namespace ddpffi
