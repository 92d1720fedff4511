// Finding out whether the ranks made the same call, and saying how they differ if not.
#pragma once

#include <algorithm>

#include "control/team.h"

namespace ddpffi {

struct Signature {
  // The hash of a call that its rank refused, which agrees with nothing.
  static constexpr uint64_t kRefused = 0;

  // The hash of what must be equal on all ranks.
  uint64_t hash = kRefused;
  // Checks what must match in pairs: a sender adds the hash of a part's shape, and its receiver
  // subtracts it. Over all ranks it sums to zero.
  uint64_t balance = 0;
};

// Thrown on every rank alike, before any output is written. The group stays usable.
struct Disagreement : std::exception {};

// The signatures of some ranks. Tallies add up in any order, so no rank needs to see them all.
struct Tally {
  explicit Tally(Signature one = {}) : least(one.hash), greatest(one.hash), balance(one.balance) {}

  void add(const Tally& other) {
    least = std::min(least, other.least);
    greatest = std::max(greatest, other.greatest);
    balance += other.balance;
  }
  bool agrees() const { return least == greatest && least != Signature::kRefused && balance == 0; }
  void require_agreement() const {
    if (!agrees()) throw Disagreement();
  }

  uint64_t least;
  uint64_t greatest;
  uint64_t balance;
};

// Every rank of `team` must call this, and none returns before all have. Throws Disagreement if the
// signatures differ. Each rank may add a small inline `payload`; the result is all ranks' payloads,
// concatenated in host order.
std::string agree(const Team& team, WaitContext& waiter, Signature signature,
                  std::string payload = {});

// What one rank asked for, in words.
struct Claim {
  static Claim refusal(const std::string& reason) {
    return {"something invalid (" + reason + ')', true};
  }

  auto fields() { return std::tie(text, is_refusal); }

  std::string text;
  bool is_refusal = false;
};

// "rank 0 and rank 2 <verb> A; rank 1 <verb> B", blaming those who differ from the most common
// text.
Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<std::string>& texts);
// The same as `rank` sees it, but those who refused their own call are to blame if any did.
Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<Claim>& claims, int64_t rank);
// Every rank must call this after a Disagreement.
Error explain_disagreement(const Team& team, WaitContext& waiter, const Claim& mine);

}  // namespace ddpffi
