#include "elastic/shrink_agreement.h"

#include <poll.h>

#include <algorithm>

#include "base/hash.h"
#include "base/wire.h"
#include "diagnostics/launcher_report.h"
#include "net/socket.h"

namespace ddpffi {
namespace {

// How long to wait for messages that, if they come at all, have already been sent.
constexpr Millis kGracePeriod{2000};

Ranks as_list(const std::set<int64_t>& ranks) { return {ranks.begin(), ranks.end()}; }

void report_end_reasons(const PeerTable& table, EndReason reason, const Ranks& ranks) {
  for (const int64_t rank : ranks) {
    report_end_reason(reason, table.info(rank).launched_rank, table.info(rank).pid);
  }
}

// Whether nobody listens there any more. `probe` keeps an attempt that has had no answer yet.
bool refuses_connections(const SocketAddress& address, Fd& probe) {
  const Millis wait(probe ? 0 : 10);
  if (!probe) probe = start_connecting(address);
  if (!probe) return errno == ECONNREFUSED;
  if (!await_socket(probe, POLLOUT, wait)) return false;
  const int status = socket_error(probe);
  probe = Fd();
  return status == ECONNREFUSED;
}

}  // namespace

ShrinkAgreement::ShrinkAgreement(PeerTable& peer_table, Millis timeout)
    : peer_table_(peer_table), timeout_(timeout) {
  peer_table.repeat_failure();
  const std::optional<Error> failure = peer_table.health().failure();
  if (failure && failure->code() == DDP_ERROR_TIMEOUT) overdue_ = failure->ranks();
}

std::shared_ptr<PeerTable> ShrinkAgreement::agree() {
  View view = mine_;
  ++view.round;
  Clock::duration waited{};
  Clock::time_point last_poll = Clock::now();
  for (uint64_t seen = 0;; peer_table_.await_change(seen, kPollInterval), view = mine_) {
    poll_interrupt();
    // Time for which this process was stopped must not count as the others' silence.
    const Clock::time_point now = Clock::now();
    waited += std::min<Clock::duration>(now - std::exchange(last_poll, now), 3 * kPollInterval);

    // Note exits before reading votes, because a rank may have left us out just before it exited.
    const Ranks cut_off = note_absences(view);
    receive_votes(view);
    if (has_anyone_gone_ahead()) return nullptr;
    const bool is_viable = leave_out(view, cut_off);
    if (view.proposes_same(mine_) && waited >= std::min(timeout_, kGracePeriod)) {
      if (!is_viable) throw minority_error(view, cut_off);
      Ranks silent = awaited();
      if (waited < timeout_) {
        std::erase_if(silent, [&](int64_t peer) {
          return heard_.contains(peer) || std::ranges::count(overdue_, peer) == 0;
        });
      }
      if (!leave_out(view, silent) && waited >= timeout_) {
        report_end_reasons(peer_table_, EndReason::kSilent, silent);
        throw minority_error(view, silent);
      }
    }

    if (!view.proposes_same(mine_)) {
      propose(view);
      waited = {};
    } else if (view.exited != mine_.exited) {
      mine_.exited = view.exited;
      announce();
    }
    if (!is_viable || !awaited().empty()) continue;
    if (!std::exchange(mine_.is_confirmed, true)) {
      announce();
      waited = {};
      if (!awaited().empty()) continue;
    }
    Ranks dropped;
    std::ranges::set_difference(mine_.out, mine_.exited, std::back_inserter(dropped));
    if (!dropped.empty()) peer_table_.keep_port();
    report_end_reasons(peer_table_, EndReason::kDropped, dropped);
    report_end_reasons(peer_table_, EndReason::kDeparted, as_list(mine_.exited));
    in_doubt_ = nullptr;
    rank_in_doubt_.clear();
    return std::exchange(proposed_, nullptr);
  }
}

void ShrinkAgreement::doubt(PeerTable& successor, const Ranks& members) {
  in_doubt_ = &successor;
  for (int64_t rank = 0; const int64_t member : members) rank_in_doubt_[member] = rank++;
}

Ranks ShrinkAgreement::members() const {
  Ranks ranks = all_ranks(peer_table_.size());
  std::erase_if(ranks, [&](int64_t rank) { return mine_.out.contains(rank); });
  return ranks;
}

void ShrinkAgreement::withdraw() {
  if (proposed_) proposed_->fail(Error(DDP_ERROR_INTERNAL, "it gave up shrinking"));
  mine_.out.insert(peer_table_.rank());
  mine_.exited.insert(peer_table_.rank());
  announce();
}

// Returns the ranks that cannot be reached, but may be running.
Ranks ShrinkAgreement::note_absences(View& view) {
  Ranks cut_off;
  for (int64_t peer = 0; peer < peer_table_.size(); ++peer) {
    if (peer == peer_table_.rank() || view.exited.contains(peer)) continue;
    Absence absence = absence_from(peer_table_, peer);
    // A rank that has moved to the successor closes the old group, and so only looks absent.
    if (absence != Absence::kNone && rank_in_doubt_.contains(peer)) {
      absence = std::min(absence, absence_from(*in_doubt_, rank_in_doubt_.at(peer)));
    }
    if (absence == Absence::kCutOff) cut_off.push_back(peer);
    if (absence != Absence::kExited) continue;
    view.out.insert(peer);
    view.exited.insert(peer);
  }
  return cut_off;
}

ShrinkAgreement::Absence ShrinkAgreement::absence_from(PeerTable& peer_table, int64_t peer) {
  const GonePeers gone = peer_table.health().gone();
  if (gone.contains(peer) && gone.at(peer).how == Departure::kLeft) return Absence::kExited;
  if (!peer_table.has_link_ended(peer)) {
    peer_table.reach(peer);
    return Absence::kNone;
  }
  const int64_t theirs = peer_table.global_ranks()[peer];
  const int64_t ours = peer_table.global_ranks()[peer_table.rank()];
  if (peer_table.topology().share_host(theirs, ours)) return Absence::kExited;
  // A reset proves nothing: it is also what a live rank answers once a partition has healed.
  const SocketAddress address = peer_table.topology().address_of(theirs, ours);
  return refuses_connections(address, probes_[address.text()]) ? Absence::kExited
                                                               : Absence::kCutOff;
}

void ShrinkAgreement::receive_votes(View& view) {
  for (int64_t peer = 0; peer < peer_table_.size(); ++peer) {
    while (peer_table_.has_message(peer, Topic::kShrinkVote)) {
      const auto theirs = decode<View>(peer_table_.take_message(peer, Topic::kShrinkVote).body);
      if (view.out.contains(peer)) continue;
      if (theirs.out.contains(peer_table_.rank())) accept_exclusion(as_list(theirs.out));
      view.round = std::max(view.round, theirs.round);
      view.out.insert(theirs.out.begin(), theirs.out.end());
      view.exited.insert(theirs.exited.begin(), theirs.exited.end());
      heard_[peer] = theirs;
    }
    if (peer_table_.has_message(peer, Topic::kLeftOut)) {
      accept_exclusion(decode<Ranks>(peer_table_.take_message(peer, Topic::kLeftOut).body));
    }
  }
}

void ShrinkAgreement::accept_exclusion(const Ranks& excluded) {
  // Tell the other excluded ranks, which may have no link to any rank that went on.
  for (const int64_t peer : excluded) {
    if (peer != peer_table_.rank()) peer_table_.send(peer, Topic::kLeftOut, encode(excluded));
  }
  throw Error(
      DDP_ERROR_ABORTED,
      {name_rank(peer_table_.rank()), " was left out of the group, which has gone on without ",
       "it: it did not answer in time, or could not be reached"},
      {peer_table_.rank()});
}

bool ShrinkAgreement::has_anyone_gone_ahead() const {
  return std::ranges::any_of(rank_in_doubt_, [&](const auto& ranks) {
    return !mine_.out.contains(ranks.first) &&
           in_doubt_->has_message(ranks.second, Topic::kShrinkVote);
  });
}

// Adds `ranks` to those left out, or returns false if the rest would be no majority. So a rank that
// is itself cut off never excludes the others.
bool ShrinkAgreement::leave_out(View& view, const Ranks& ranks) const {
  std::set<int64_t> out = view.out;
  out.insert(ranks.begin(), ranks.end());
  const int64_t size = peer_table_.size();
  if (2 * (size - std::ssize(out)) <= size - std::ssize(view.exited)) return false;
  view.out = std::move(out);
  return true;
}

Error ShrinkAgreement::minority_error(const View& view, const Ranks& silent) const {
  std::set<int64_t> missing = view.out;
  missing.insert(silent.begin(), silent.end());
  std::erase_if(missing, [&](int64_t rank) { return view.exited.contains(rank); });
  const int64_t counted = peer_table_.size() - std::ssize(view.exited);
  return {DDP_ERROR_PEER_LOST,
          {"the group cannot shrink: ", name_ranks(as_list(missing)),
           " did not answer but may be running, and ", counted - std::ssize(missing), " of ",
           counted, " is no majority"},
          as_list(missing)};
}

// The members that have not sent our proposal or, once we have confirmed it, have not confirmed it.
Ranks ShrinkAgreement::awaited() const {
  Ranks ranks = members();
  std::erase_if(ranks, [&](int64_t peer) {
    const auto theirs = heard_.find(peer);
    return peer == peer_table_.rank() ||
           (theirs != heard_.end() && theirs->second.proposes_same(mine_) &&
            (theirs->second.is_confirmed || !mine_.is_confirmed));
  });
  return ranks;
}

// The successor's peer table is made before the proposal is announced. So once a proposal is
// confirmed all its members have that table, and a rank that abandons the proposal can fail the
// table to stop those that have begun to form the group.
void ShrinkAgreement::propose(const View& view) {
  if (proposed_ && mine_.is_confirmed) {
    proposed_->fail(Error(DDP_ERROR_PEER_LOST, "another rank was lost meanwhile"));
  }
  if (view.out != mine_.out) tell_excluded(view);
  mine_ = view;
  mine_.is_confirmed = false;
  Hash key;
  key.add(mine_.round);
  for (const int64_t rank : mine_.out) key.add(rank);
  proposed_ = peer_table_.make_successor(key.value(), members());
  announce();
}

void ShrinkAgreement::tell_excluded(const View& view) {
  Ranks excluded;
  std::ranges::set_difference(view.out, view.exited, std::back_inserter(excluded));
  Ranks in_successor;
  for (const int64_t peer : excluded) {
    peer_table_.send(peer, Topic::kLeftOut, encode(excluded));
    if (rank_in_doubt_.contains(peer)) in_successor.push_back(rank_in_doubt_.at(peer));
  }
  for (const int64_t peer : in_successor) {
    in_doubt_->send(peer, Topic::kLeftOut, encode(in_successor));
  }
}

void ShrinkAgreement::announce() {
  const std::string body = encode(mine_);
  for (const int64_t peer : members()) {
    if (peer != peer_table_.rank()) peer_table_.send(peer, Topic::kShrinkVote, body);
  }
}

}  // namespace ddpffi
