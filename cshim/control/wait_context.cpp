#include "control/watch.h"

#include <algorithm>

#include "control/inquiry.h"
#include "control/team.h"

namespace ddpffi {

void Watch::look_around() const {
  poll_interrupt();
  group_.health().throw_if_failed();
}

void Watch::note_wait(Clock::time_point now) const {
  if (scope_ == kCollective) group_.roster().logbook().note_wait(now);
}

void Watch::check(const Team& team, Need need, const Missing& missing) {
  look_around();
  // In this order: whatever a peer did before it went must count as done.
  const GonePeers gone = group_.health().gone();
  const Ranks waited_for = team.in_group(missing());
  if (waited_for.empty()) return;
  if (scope_ == kCollective && need != kNobody) group_.roster().logbook().note_wait(waited_for);
  if (!gone.empty() && need != kNobody && is_vain(gone, team, need, waited_for)) throw gone.blame();
  if (deadline_.expired()) time_out(need, waited_for);
}

bool Watch::is_vain(const GonePeers& gone, const Team& team, Need need, const Ranks& waited_for) {
  Roster& roster = group_.roster();
  const bool is_collective = scope_ == kCollective;
  const auto has_ended_call = [&](int64_t rank) {
    return is_collective ? gone.at(rank).steps > roster.steps()
                         : roster.has_message(rank, Topic::kDelivered);
  };
  const Ranks needed =
      need != kMissing && is_collective ? team.in_group(team.others()) : waited_for;
  for (const int64_t rank : needed) {
    if (gone.contains(rank) && (need != kData || !has_ended_call(rank))) return true;
  }
  if (!is_collective) return false;
  for (const auto& [rank, peer] : gone) {
    if (peer.how != Departure::kDied && !has_ended_call(rank)) return true;
  }
  // One that died may have finished the call, but not if another has yet to begin it. If all have
  // begun, whoever does need the dead one will fail, and say so.
  if (!gone.any_lost()) return false;
  if (question_ == 0) question_ = roster.ask();
  return std::ranges::any_of(group_.others(), [&](int64_t peer) {
    return roster.answer_of(peer, question_).value_or(roster.steps()) < roster.steps();
  });
}

namespace {

// The rank that a peer timed out on is in the call, so the fault lies between the two.
Error with_both_ends(const Error& cause, const GonePeers& gone) {
  if (cause.code() != DDP_ERROR_TIMEOUT || cause.ranks().size() != 1) return cause;
  for (const auto& [rank, peer] : gone) {
    if (peer.cause.ranks() != cause.ranks() || rank == cause.ranks()[0]) continue;
    return {
        cause.code(),
        {cause.text(), "; ", name_rank(rank),
         " says so, although both are in the call: check the network between them, and its MTU"},
        {rank, cause.ranks()[0]}};
  }
  return cause;
}

}  // namespace

void Watch::time_out(Need need, const Ranks& waited_for) const {
  Roster& roster = group_.roster();
  if (!roster.has_links()) throw timeout_error(what_, deadline_.timeout(), {});
  const Ranks behind = scope_ == kCollective ? roster.roll_call() : waited_for;
  if (const GonePeers gone = group_.health().gone(); gone.any_lost()) {
    throw behind.empty() ? with_both_ends(gone.blame(), gone) : gone.blame();
  }
  if (!behind.empty()) {
    // A missing rank that is in this very call is itself waiting, for one that is behind.
    Ranks both = waited_for;
    std::erase_if(both, [&](int64_t rank) { return std::ranges::count(behind, rank) == 0; });
    const Ranks& late = both.empty() || need != kMissing ? behind : both;
    throw timeout_error(what_, deadline_.timeout(), late,
                        scope_ == kCollective ? roster.inquiry().explain_call(late)
                                              : roster.inquiry().explain_message(late));
  }
  if (need != kData) {
    // All are in the call, so those who wait on the network know more than we do.
    const Error cause = group_.health().await_cause().value_or(
        timeout_error(what_, deadline_.timeout(), waited_for));
    throw with_both_ends(cause, group_.health().gone());
  }
  // Either end of a stalled connection may be at fault, so the others are told of both.
  const Text stall(" timed out after ", describe(deadline_.timeout()), " waiting for data to pass ",
                   "between ", name_rank(roster.rank()), " and ", name_ranks(waited_for),
                   ", although all ranks are in the call: check the network, and its MTU");
  Ranks ends = waited_for;
  ends.push_back(roster.rank());
  throw roster.fail(Error(DDP_ERROR_TIMEOUT, {what_, stall}, waited_for).during(what_),
                    Error(DDP_ERROR_TIMEOUT, {what_, stall}, ends).during(what_));
}

Error timeout_error(const std::string& what, Millis timeout, const Ranks& late,
                    const Text& explanation) {
  return {DDP_ERROR_TIMEOUT,
          {what, " timed out after ", describe(timeout), late.empty() ? "" : " waiting for ",
           name_ranks(late), explanation},
          late};
}

}  // namespace ddpffi
