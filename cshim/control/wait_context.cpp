#include "control/wait_context.h"

#include <algorithm>

namespace ddpffi {

void WaitContext::poll_failures() const {
  poll_interrupt();
  group_.health().throw_if_failed();
}

void WaitContext::note_wait(Clock::time_point now) const {
  if (scope_ == kCollective) group_.peer_table().call_log().note_wait(now);
}

void WaitContext::check(const RankSet& team, Need need, const Missing& missing) {
  poll_failures();
  // Read the departures first, so that `missing` sees all that those peers did before they went.
  const GonePeers gone = group_.health().gone();
  const Ranks waited_for = team.in_group(missing());
  if (waited_for.empty()) return;
  if (scope_ == kCollective && need != kNobody)
    group_.peer_table().call_log().note_wait(waited_for);
  if (!gone.empty() && need != kNobody && is_hopeless(gone, team, need, waited_for))
    throw gone.blame();
  if (patience_ ? !extends_deadline(*patience_) : deadline_.expired()) time_out(need, waited_for);
}

bool WaitContext::extends_deadline(Deadline& patience) {
  PeerTable& peer_table = group_.peer_table();
  if (patience.expired()) return false;
  if (!half_timeout_.expired()) return true;
  if (patient_query_ != 0) {
    const bool is_any_working = std::ranges::any_of(group_.others(), [&](int64_t peer) {
      return peer_table.answer_of(peer, patient_query_).value_or(0) < peer_table.steps();
    });
    if (!is_any_working) return false;
    if (const Ranks silent = peer_table.silent_since(patient_query_); !silent.empty()) {
      if (const GonePeers gone = group_.health().gone(); gone.any_lost()) throw gone.blame();
      throw timeout_error(what_, deadline_.timeout(), silent);
    }
  }
  patient_query_ = peer_table.ask();
  half_timeout_ = Deadline(half_timeout_.timeout());
  deadline_ = Deadline(deadline_.timeout());
  return !half_timeout_.expired();
}

void WaitContext::await(const RankSet& team, Need need, const Missing& missing) {
  if (team.peer_table().poll_until([&] { return missing().empty(); })) return;
  for (uint64_t seen = 0; !missing().empty(); team.peer_table().await_change(seen, next_sleep())) {
    check(team, need, missing);
  }
}

void WaitContext::await_sent(int64_t peer, uint64_t mark) {
  if (mark == 0) return;
  await(group_, kNobody,
        [&] { return group_.peer_table().has_sent(peer, mark) ? Ranks() : Ranks{peer}; });
}

bool WaitContext::is_hopeless(const GonePeers& gone, const RankSet& team, Need need,
                              const Ranks& waited_for) {
  PeerTable& peer_table = group_.peer_table();
  const bool is_collective = scope_ == kCollective;
  const auto has_ended_call = [&](int64_t rank) {
    return is_collective && gone.at(rank).steps > peer_table.steps();
  };
  const Ranks needed =
      need == kWholeTeam && is_collective ? team.in_group(team.others()) : waited_for;
  for (const int64_t rank : needed) {
    if (gone.contains(rank) && (need != kData || !has_ended_call(rank))) return true;
  }
  if (!is_collective) return false;
  for (const auto& [rank, peer] : gone) {
    if (peer.how != Departure::kDied && !has_ended_call(rank)) return true;
  }
  // A rank that died may have finished the call, but not if another rank has yet to begin it. If
  // all have begun, any rank that still needs the dead one will fail and tell us.
  if (!gone.any_lost()) return false;
  if (query_ == 0) query_ = peer_table.ask();
  return std::ranges::any_of(group_.others(), [&](int64_t peer) {
    return peer_table.answer_of(peer, query_).value_or(peer_table.steps()) < peer_table.steps();
  });
}

namespace {

// For a peer that timed out on a rank which is in the call too. Blames both, since the fault
// probably lies in the network between them.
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

void WaitContext::time_out(Need need, const Ranks& waited_for) const {
  PeerTable& peer_table = group_.peer_table();
  if (!peer_table.has_links()) throw timeout_error(what_, deadline_.timeout(), {});
  const Ranks behind = scope_ == kCollective ? peer_table.query_progress() : waited_for;
  if (const GonePeers gone = group_.health().gone(); gone.any_lost()) {
    throw behind.empty() ? with_both_ends(gone.blame(), gone) : gone.blame();
  }
  if (!behind.empty()) {
    // A missing rank that is in this very call is itself waiting, for one that is behind.
    Ranks both = waited_for;
    std::erase_if(both, [&](int64_t rank) { return std::ranges::count(behind, rank) == 0; });
    const Ranks& late = both.empty() || need != kMissing ? behind : both;
    const WaitKind kind = scope_ == kCollective ? WaitKind::kCollective : WaitKind::kMessage;
    throw timeout_error(what_, deadline_.timeout(), late, peer_table.explain_timeout(kind, late));
  }
  if (need != kData) {
    // All ranks are in the call, so prefer the error of a rank that is waiting on the network.
    const Error cause = group_.health().await_cause().value_or(
        timeout_error(what_, deadline_.timeout(), waited_for));
    throw with_both_ends(cause, group_.health().gone());
  }
  // Either end of a stalled connection may be at fault, so the others are told of both.
  const Text stall(" timed out after ", describe(deadline_.timeout()), " waiting for data to pass ",
                   "between ", name_rank(peer_table.rank()), " and ", name_ranks(waited_for),
                   ", although all ranks are in the call: check the network, and its MTU");
  Ranks ends = waited_for;
  ends.push_back(peer_table.rank());
  throw peer_table.fail(Error(DDP_ERROR_TIMEOUT, {what_, stall}, waited_for).during(what_),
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
