// Decides when one call has waited in vain, and for whom.
#pragma once

#include <functional>

#include "control/health.h"

namespace ddpffi {

class Team;

class Watch {
 public:
  // A collective is a step of every rank's. A transfer concerns two, beside any collective.
  enum Scope : uint8_t { kCollective, kTransfer };
  // Whose departure makes the wait vain. A rank may exit as soon as its own call has returned, so
  // that is not always everyone's.
  enum Need : uint8_t {
    kMissing,
    // No member of the team can finish the call before this wait is over.
    kWholeTeam,
    // Data is on its way over a network: any member that has not said that it is done.
    kData,
    // Some other wait will notice.
    kNobody,
  };
  using Missing = std::function<Ranks()>;

  // `what` names the call in messages.
  Watch(const Team& group, const char* what, Millis timeout, Scope scope = kCollective)
      : group_(group), what_(what), scope_(scope), deadline_(timeout) {}

  // Throws if the host interrupts or the group has failed.
  void look_around() const;
  // Also if a departure makes the wait vain, or time is up. `missing` gives the ranks of `team`
  // that are still waited for, and none once the wait is over.
  void check(const Team& team, Need need, const Missing& missing);
  // For a wait that has yet to check, but has read the clock anyway.
  void note_wait(Clock::time_point now) const;
  Millis next_sleep() { return deadline_.next_sleep(); }

  // All the group's ranks.
  const Team& group() const { return group_; }
  const char* what() const { return what_; }
  Scope scope() const { return scope_; }
  Millis timeout() const { return deadline_.timeout(); }

 private:
  bool is_vain(const GonePeers& gone, const Team& team, Need need, const Ranks& waited_for);
  [[noreturn]] void time_out(Need need, const Ranks& waited_for) const;

  const Team& group_;
  const char* what_;
  Scope scope_;
  Deadline deadline_;
  // The roll call that a loss made us start.
  int64_t question_ = 0;
};

// "all_reduce timed out after 5 s waiting for rank 2"
Error timeout_error(const std::string& what, Millis timeout, const Ranks& late,
                    const Text& explanation = {});

}  // namespace ddpffi
