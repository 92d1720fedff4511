// One call's wait: decides when it must fail, and which ranks to blame.
#pragma once

#include <functional>

#include "control/rank_set.h"

namespace ddpffi {

class WaitContext {
 public:
  // A collective involves all ranks. A transfer involves two, and may overlap a collective.
  enum Scope : uint8_t { kCollective, kTransfer };
  // Whose departure fails the wait. A rank may exit as soon as its own call has returned, so not
  // every departure does.
  enum Need : uint8_t {
    // The ranks that are still waited for.
    kMissing,
    // Any member of the team, since none can finish the call before this wait is over.
    kWholeTeam,
    // As kMissing, unless they have announced the end of their call. For data in transit on Gloo.
    kData,
    // Nobody's: another wait is responsible for noticing departures.
    kNobody,
  };
  using Missing = std::function<Ranks()>;

  // `what` names the call in messages.
  WaitContext(const RankSet& group, const char* what, Millis timeout, Scope scope = kCollective)
      : group_(group), what_(what), scope_(scope), deadline_(timeout) {}

  // Lets the wait outlast its timeout, up to `longest`, while every rank's process still answers.
  // A collective can then wait for a rank that is doing long work, but not for one that has
  // stopped.
  void be_patient(Millis longest) { patience_.emplace(longest); }

  // Throws if the runtime interrupts or the group has failed.
  void poll_failures() const;
  // Also throws if a needed rank has gone, or if time is up. `missing` gives the ranks of `team`
  // that are still waited for, and none once the wait is over.
  void check(const RankSet& team, Need need, const Missing& missing);
  // Waits, checking whenever the peer table changes, until `missing` gives no ranks.
  void await(const RankSet& team, Need need, const Missing& missing);
  // Waits until a message has left this process. `peer` is numbered as in the group, and `mark` is
  // what PeerTable::send returned.
  void await_sent(int64_t peer, uint64_t mark);
  // Records the start of the wait before the first check(), for a caller that has read the clock.
  void note_wait(Clock::time_point now) const;
  // A transport calls this once it knows that all ranks are in the call. What follows counts as
  // moving data, and no longer as waiting for peers.
  void note_arrival() const {
    if (scope_ == kCollective) group_.peer_table().call_log().note_arrival();
  }
  Millis next_sleep() { return deadline_.next_sleep(); }

  // All the group's ranks.
  const RankSet& group() const { return group_; }
  const char* what() const { return what_; }
  Scope scope() const { return scope_; }
  Millis timeout() const { return deadline_.timeout(); }

 private:
  bool is_hopeless(const GonePeers& gone, const RankSet& team, Need need, const Ranks& waited_for);
  bool extends_deadline(Deadline& patience);
  [[noreturn]] void time_out(Need need, const Ranks& waited_for) const;

  const RankSet& group_;
  const char* what_;
  Scope scope_;
  Deadline deadline_;
  // The number of the progress query that we sent after a peer was lost, or 0.
  int64_t query_ = 0;
  std::optional<Deadline> patience_;
  // A patient wait sends a query in the middle of each timeout, and looks for answers at its end.
  Deadline half_timeout_{deadline_.timeout() / 2 + Millis(1)};
  int64_t patient_query_ = 0;
};

// "all_reduce timed out after 5 s waiting for rank 2"
Error timeout_error(const std::string& what, Millis timeout, const Ranks& late,
                    const Text& explanation = {});

}  // namespace ddpffi
