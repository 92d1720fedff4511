#include "control/survivors.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/hash.h"
#include "base/wire.h"
#include "net/socket.h"

namespace ddpffi {
namespace {

// For news that is on its way already, if it is coming at all.
constexpr Millis kLastCall{2000};

Ranks as_list(const std::set<int64_t>& ranks) { return {ranks.begin(), ranks.end()}; }

// Whether nobody listens there any more. `probe` keeps an attempt that has had no answer yet.
bool refuses_calls(const SocketAddress& address, Fd& probe) {
  const Millis wait(probe ? 0 : 10);
  if (!probe) probe = start_connecting(address);
  if (!probe) return errno == ECONNREFUSED;
  if (!await_socket(probe, POLLOUT, wait)) return false;
  int status = 0;
  socklen_t size = sizeof status;
  getsockopt(probe.get(), SOL_SOCKET, SO_ERROR, &status, &size);
  probe = Fd();
  return status == ECONNREFUSED;
}

}  // namespace

Survivors::View Survivors::View::unpack(std::string_view bytes) {
  Reader in(bytes);
  const auto take_set = [&] {
    const Ranks ranks = in.ranks();
    return std::set(ranks.begin(), ranks.end());
  };
  return {in.number(), take_set(), take_set(), in.number() != 0};
}

std::string Survivors::View::pack() const {
  Writer writer;
  writer.number(round).ranks(as_list(out)).ranks(as_list(exited));
  return writer.number(is_confirmed ? 1 : 0).bytes();
}

Survivors::Survivors(Roster& roster, Millis patience) : roster_(roster), patience_(patience) {
  roster.repeat_failure();
  const std::optional<Error> failure = roster.health().failure();
  if (failure && failure->code() == DDP_ERROR_TIMEOUT) overdue_ = failure->ranks();
}

std::shared_ptr<Roster> Survivors::agree() {
  View view = mine_;
  ++view.round;
  Clock::duration waited{};
  Clock::time_point last_look = Clock::now();
  for (uint64_t seen = 0;; roster_.await_change(seen, kPollInterval), view = mine_) {
    poll_interrupt();
    // Time for which this process was stopped is not the others' silence.
    const Clock::time_point now = Clock::now();
    waited += std::min<Clock::duration>(now - std::exchange(last_look, now), 3 * kPollInterval);

    // In this order: a rank that has exited may have left us out before it did.
    const Ranks cut_off = note_absences(view);
    hear(view);
    if (has_anyone_gone_ahead()) return nullptr;
    const bool is_viable = leave_out(view, cut_off);
    if (view.proposes_same(mine_) && waited >= std::min(patience_, kLastCall)) {
      if (!is_viable) throw minority_error(view, cut_off);
      Ranks silent = awaited();
      if (waited < patience_) {
        std::erase_if(silent, [&](int64_t peer) {
          return heard_.contains(peer) || std::ranges::count(overdue_, peer) == 0;
        });
      }
      if (!leave_out(view, silent) && waited >= patience_) {
        roster_.tell_fate(Fate::kSilent, silent);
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
    if (!dropped.empty()) roster_.keep_port();
    roster_.tell_fate(Fate::kDropped, dropped);
    roster_.tell_fate(Fate::kOutlived, as_list(mine_.exited));
    in_doubt_ = nullptr;
    rank_in_doubt_.clear();
    return std::exchange(proposed_, nullptr);
  }
}

void Survivors::doubt(Roster& successor, const Ranks& members) {
  in_doubt_ = &successor;
  for (int64_t rank = 0; const int64_t member : members) rank_in_doubt_[member] = rank++;
}

Ranks Survivors::members() const {
  Ranks ranks;
  for (int64_t rank = 0; rank < roster_.size(); ++rank) {
    if (!mine_.out.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Survivors::withdraw() {
  if (proposed_) proposed_->fail(Error(DDP_ERROR_INTERNAL, "it gave up shrinking"));
  mine_.out.insert(roster_.rank());
  mine_.exited.insert(roster_.rank());
  announce();
}

// Returns the ranks that cannot be reached, but may be running.
Ranks Survivors::note_absences(View& view) {
  Ranks cut_off;
  for (int64_t peer = 0; peer < roster_.size(); ++peer) {
    if (peer == roster_.rank() || view.exited.contains(peer)) continue;
    Absence absence = absence_from(roster_, peer);
    // One that has gone ahead closes the old group.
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

Survivors::Absence Survivors::absence_from(Roster& roster, int64_t peer) {
  const GonePeers gone = roster.health().gone();
  if (gone.contains(peer) && gone.at(peer).how == Departure::kLeft) return Absence::kExited;
  if (!roster.has_link_ended(peer)) {
    roster.reach(peer);
    return Absence::kNone;
  }
  const int64_t theirs = roster.global_ranks()[peer];
  const int64_t ours = roster.global_ranks()[roster.rank()];
  if (roster.topology().share_host(theirs, ours)) return Absence::kExited;
  // A reset proves nothing: it is also what a live rank answers once a partition has healed.
  const SocketAddress address = roster.topology().address_of(theirs, ours);
  return refuses_calls(address, probes_[address.text()]) ? Absence::kExited : Absence::kCutOff;
}

void Survivors::hear(View& view) {
  for (int64_t peer = 0; peer < roster_.size(); ++peer) {
    while (roster_.has_message(peer, Topic::kSurvivors)) {
      const View theirs = View::unpack(roster_.take_message(peer, Topic::kSurvivors).body);
      if (view.out.contains(peer)) continue;
      if (theirs.out.contains(roster_.rank())) accept_exclusion(as_list(theirs.out));
      view.round = std::max(view.round, theirs.round);
      view.out.insert(theirs.out.begin(), theirs.out.end());
      view.exited.insert(theirs.exited.begin(), theirs.exited.end());
      heard_[peer] = theirs;
    }
    if (roster_.has_message(peer, Topic::kLeftOut)) {
      accept_exclusion(Reader(roster_.take_message(peer, Topic::kLeftOut).body).ranks());
    }
  }
}

void Survivors::accept_exclusion(const Ranks& excluded) {
  // Some of them may have no link to any rank that went on.
  for (const int64_t peer : excluded) {
    if (peer != roster_.rank())
      roster_.send(peer, Topic::kLeftOut, Writer().ranks(excluded).bytes());
  }
  throw Error(DDP_ERROR_ABORTED,
              {name_rank(roster_.rank()), " was left out of the group, which has gone on without ",
               "it: it did not answer in time, or could not be reached"},
              {roster_.rank()});
}

bool Survivors::has_anyone_gone_ahead() const {
  return std::ranges::any_of(rank_in_doubt_, [&](const auto& ranks) {
    return !mine_.out.contains(ranks.first) &&
           in_doubt_->has_message(ranks.second, Topic::kSurvivors);
  });
}

// Unless the rest would be no majority. So a rank that is itself cut off drives nobody out.
bool Survivors::leave_out(View& view, const Ranks& ranks) const {
  std::set<int64_t> out = view.out;
  out.insert(ranks.begin(), ranks.end());
  const int64_t size = roster_.size();
  if (2 * (size - std::ssize(out)) <= size - std::ssize(view.exited)) return false;
  view.out = std::move(out);
  return true;
}

Error Survivors::minority_error(const View& view, const Ranks& silent) const {
  std::set<int64_t> missing = view.out;
  missing.insert(silent.begin(), silent.end());
  std::erase_if(missing, [&](int64_t rank) { return view.exited.contains(rank); });
  const int64_t counted = roster_.size() - std::ssize(view.exited);
  return {DDP_ERROR_PEER_LOST,
          {"the group cannot shrink: ", name_ranks(as_list(missing)),
           " did not answer but may be running, and ", counted - std::ssize(missing), " of ",
           counted, " is no majority"},
          as_list(missing)};
}

// Those who have not come as far as this rank.
Ranks Survivors::awaited() const {
  Ranks ranks = members();
  std::erase_if(ranks, [&](int64_t peer) {
    const auto theirs = heard_.find(peer);
    return peer == roster_.rank() ||
           (theirs != heard_.end() && theirs->second.proposes_same(mine_) &&
            (theirs->second.is_confirmed || !mine_.is_confirmed));
  });
  return ranks;
}

// The new roster listens before anyone hears of it. So once a list is confirmed, a rank that moves
// on from it can stop those who have begun to form its group.
void Survivors::propose(const View& view) {
  if (proposed_ && mine_.is_confirmed) {
    proposed_->fail(Error(DDP_ERROR_PEER_LOST, "another rank was lost meanwhile"));
  }
  if (view.out != mine_.out) tell_excluded(view);
  mine_ = view;
  mine_.is_confirmed = false;
  Hash key;
  key.add(mine_.round);
  for (const int64_t rank : mine_.out) key.add(rank);
  proposed_ = roster_.make_successor(key.value(), members());
  announce();
}

void Survivors::tell_excluded(const View& view) {
  Ranks excluded;
  std::ranges::set_difference(view.out, view.exited, std::back_inserter(excluded));
  Ranks in_successor;
  for (const int64_t peer : excluded) {
    roster_.send(peer, Topic::kLeftOut, Writer().ranks(excluded).bytes());
    if (rank_in_doubt_.contains(peer)) in_successor.push_back(rank_in_doubt_.at(peer));
  }
  for (const int64_t peer : in_successor) {
    in_doubt_->send(peer, Topic::kLeftOut, Writer().ranks(in_successor).bytes());
  }
}

void Survivors::announce() {
  const std::string body = mine_.pack();
  for (const int64_t peer : members()) {
    if (peer != roster_.rank()) roster_.send(peer, Topic::kSurvivors, body);
  }
}

}  // namespace ddpffi
