#include "elastic/consensus.h"

#include <algorithm>
#include <utility>

namespace ddpffi {
namespace {

using Members = Consensus::Members;
// For each member, those that it cannot exchange messages with.
using BrokenLinks = std::map<MemberId, std::set<MemberId>>;

bool includes(const Members& members, MemberId id) {
  return std::ranges::find(members, id) != members.end();
}

// Finds the largest part of `members` with no broken link, by branching on the member that has the
// most. The search is exponential, so after `budget` branches it settles for the best so far.
void find_largest_clique(const Members& members, const BrokenLinks& broken, Members& best,
                         int& budget) {
  if (members.size() <= best.size() || (--budget < 0 && !best.empty())) return;
  const std::set<MemberId> remaining(members.begin(), members.end());
  MemberId worst = 0;
  int64_t most = 0;
  for (const auto& [id, others] : broken) {
    if (!remaining.contains(id)) continue;
    const int64_t count =
        std::ranges::count_if(others, [&](MemberId other) { return remaining.contains(other); });
    if (count >= most) std::tie(worst, most) = std::tie(id, count);
  }
  if (most == 0) {
    best = members;
    return;
  }
  Members without_it = members;
  std::erase(without_it, worst);
  find_largest_clique(without_it, broken, best, budget);
  Members with_it = members;
  std::erase_if(with_it, [&](MemberId id) { return broken.at(worst).contains(id); });
  find_largest_clique(with_it, broken, best, budget);
}

}  // namespace

Consensus::Consensus(MemberId self, Configuration configuration, Timing timing)
    : self_(self), timing_(timing), is_voter_(includes(configuration.members, self)) {
  for (const MemberId id : configuration.members) {
    if (id != self) peers_[id] = {};
  }
  mine_.record.configuration = std::move(configuration);
}

void Consensus::request_change() {
  if (state_ == State::kAgreed) state_ = State::kRunning;
  if (std::exchange(mine_.wants_change, true)) return;
  // Members that were ready have had no reason to speak since.
  for (auto& [id, peer] : peers_) {
    if (peer.status) peer.last_heard = now_;
  }
  tell_everyone();
}

void Consensus::offer_growth(const Configuration& grown) {
  grown_ = grown;
  mine_.offered_mesh = grown.mesh;
  request_change();
}

// ---- What this member knows of the others ----

bool Consensus::is_unreachable(const Peer& peer) const {
  return !may_still_answer(peer) ||
         (peer.suspected_since && now_ - *peer.suspected_since >= timing_.grace);
}

// One failure may be a reset that a new link mends, so it takes two to give up at once.
bool Consensus::may_still_answer(const Peer& peer) const {
  return peer.link_failures < 2 && now_ - peer.last_heard < timing_.timeout;
}

bool Consensus::is_present(const Peer& peer) const {
  return peer.status && peer.status->wants_change && !is_unreachable(peer);
}

bool Consensus::is_quorum(size_t count) const {
  return 2 * count > configuration().members.size() - mine_.exited.size();
}

// Whether `test` holds for the votes of a quorum. It must hold for this member's.
template <class Test>
bool Consensus::has_quorum_of(const Test& test) const {
  size_t count = 1;
  for (const auto& [id, peer] : peers_) {
    if (!has_exited(id) && peer.status && test(peer.status->record.vote)) ++count;
  }
  return is_quorum(count);
}

void Consensus::suspect(MemberId peer) {
  if (!peers_.contains(peer)) return;
  std::optional<Time>& since = peers_[peer].suspected_since;
  since = since.value_or(now_);
}

void Consensus::note_working(MemberId peer) {
  if (peers_.contains(peer)) peers_[peer] = {peers_[peer].status, now_, {}, 0};
}

void Consensus::note_link_failure(MemberId peer) {
  suspect(peer);
  if (peers_.contains(peer)) ++peers_[peer].link_failures;
}

void Consensus::note_exit(MemberId id, const Vote& last) {
  if (!peers_.contains(id) || !mine_.exited.try_emplace(id, last).second) return;
  // It may have been in the quorum of a later ballot, so no earlier one may succeed any more.
  promise(last.promised);
  tell_everyone();
}

void Consensus::receive_testimony(MemberId peer, const Record& last) {
  if (state_ != State::kRunning) return;
  const int64_t epoch = last.configuration.epoch;
  // It may only have moved to another mesh, of which this witness knows nothing.
  if (epoch > configuration().epoch) return adopt(last.configuration);
  if (is_voter_) note_exit(peer, epoch == configuration().epoch ? last.vote : Vote());
}

void Consensus::receive(MemberId peer, const Status& status) {
  // No job counts this far, and larger numbers would overflow.
  const auto is_sane = [](int64_t number) { return number >= 0 && number <= INT32_MAX; };
  const auto is_sound = [&](const Vote& vote) {
    return is_sane(vote.promised.round) && is_sane(vote.accepted.round) &&
           is_sane(vote.proposal.epoch);
  };
  if (!is_sane(status.record.configuration.epoch) || !is_sound(status.record.vote) ||
      !std::ranges::all_of(status.exited,
                           [&](const auto& each) { return is_sound(each.second); })) {
    return;
  }
  if (state_ != State::kRunning) return;
  if (status.record.configuration.epoch > configuration().epoch) adopt(status.record.configuration);
  if (state_ != State::kRunning || !is_voter_) return;
  const bool is_current = status.record.configuration.epoch == configuration().epoch;
  for (const auto& [id, last] : status.exited) note_exit(id, is_current ? last : Vote());
  if (!is_current) output_.recipients.insert(peer);
  if (!is_current || !peers_.contains(peer)) return;

  Peer& sender = peers_[peer];
  // The sequence starts again when a member that had gone on with this epoch comes back.
  const auto order = [](const Status& each) { return std::pair(each.wants_change, each.sequence); };
  if (sender.status && order(status) <= order(*sender.status)) return;
  if (status.wants_change || !mine_.wants_change) sender = {{}, now_, {}, 0};
  sender.status = status;
  if (!status.wants_change) return;
  request_change();
  consider(status.record.vote);
  // Saves waiting for a link to time out here too. A sender that is itself cut off is not believed.
  if (includes(status.unreachable, self_) ||
      !is_quorum(peers_.size() + 1 - status.exited.size() - status.unreachable.size())) {
    return;
  }
  for (const MemberId id : status.unreachable) {
    if (is_awaited(id)) suspect(id);
  }
}

void Consensus::update_view() {
  Members unreachable;
  bool is_settled = true;
  for (const auto& [id, peer] : peers_) {
    if (has_exited(id) || is_present(peer)) continue;
    if (is_unreachable(peer)) {
      unreachable.push_back(id);
    } else {
      is_settled = false;
    }
  }
  if (is_settled != mine_.is_settled || unreachable != mine_.unreachable) tell_everyone();
  mine_.is_settled = is_settled;
  mine_.unreachable = std::move(unreachable);

  const auto is_here = [&](MemberId id) {
    return id == self_ || (!has_exited(id) && !is_awaited(id));
  };
  const bool is_disputed = std::ranges::any_of(peers_, [&](const auto& entry) {
    return is_here(entry.first) && std::ranges::any_of(entry.second.status->unreachable, is_here);
  });
  disputed_since_ = is_disputed ? std::optional(disputed_since_.value_or(now_)) : std::nullopt;
}

// Whether a member that is present is still finding out whom it can reach. A dispute gets some time
// too: it mostly means that one of the two has just died, and leaving out the other would be a
// waste.
bool Consensus::awaits_views() const {
  return (disputed_since_ && now_ - *disputed_since_ < timing_.grace) ||
         std::ranges::any_of(peers_, [&](const auto& entry) {
           const auto& [id, peer] = entry;
           return !has_exited(id) && is_present(peer) && !peer.status->is_settled;
         });
}

// ---- Choosing the successor ----

// Of this member and those present, the most that can all reach each other, in order.
Members Consensus::largest_connected_set() const {
  Members present;
  BrokenLinks broken;
  for (const MemberId id : configuration().members) {
    if (id != self_ && (has_exited(id) || !is_present(peers_.at(id)))) continue;
    present.push_back(id);
    if (id == self_) continue;
    const std::optional<Status>& status = peers_.at(id).status;
    for (const MemberId other : status ? status->unreachable : Members()) {
      broken[id].insert(other);
      broken[other].insert(id);
    }
  }
  Members best;
  int budget = 1000;
  find_largest_clique(present, broken, best, budget);
  return best;
}

Members Consensus::unaccounted() const {
  const Members connected = largest_connected_set();
  Members rest = configuration().members;
  std::erase_if(
      rest, [&](MemberId id) { return id == self_ || has_exited(id) || includes(connected, id); });
  return rest;
}

// Returns nothing while any member is still finding out whom it can reach, or with no quorum.
std::optional<Configuration> Consensus::plan_successor() const {
  if (!mine_.is_settled || awaits_views()) return std::nullopt;
  const bool all_offer_growth =
      mine_.offered_mesh != 0 && std::ranges::all_of(peers_, [&](const auto& entry) {
        return entry.second.status && entry.second.status->offered_mesh == mine_.offered_mesh;
      });
  Members members = largest_connected_set();
  if (!is_quorum(members.size())) return std::nullopt;
  if (all_offer_growth && members == configuration().members) return grown_;
  return Configuration{configuration().epoch + 1, std::move(members), configuration().mesh};
}

void Consensus::promise(Ballot ballot) {
  if (ballot <= vote().promised) return;
  vote().promised = ballot;
  stalled_since_.reset();
  output_.must_record = true;
  if (ballot.leader == self_) {
    tell_everyone();
  } else {
    output_.recipients.insert(ballot.leader);
  }
}

// A ballot and its proposal count whoever passes them on.
void Consensus::consider(const Vote& theirs) {
  promise(theirs.promised);
  if (theirs.accepted < vote().promised || theirs.accepted == vote().accepted) return;
  vote().accepted = theirs.accepted;
  vote().proposal = theirs.proposal;
  output_.must_record = true;
  output_.recipients.insert(theirs.accepted.leader);
}

// The plan's first member leads. If its ballot stalls, the others take turns, ever more slowly.
void Consensus::start_ballot_if_due(const Configuration& plan) {
  const auto stalled_since = stalled_since_.value_or(now_);
  stalled_since_ = stalled_since;
  const Ballot last = vote().promised;
  if (!includes(plan.members, self_) || (last.round > 0 && last.leader == self_)) return;
  const Members& members = configuration().members;
  const int64_t turn = std::ranges::find(members, self_) - members.begin();
  const bool is_free = last.round == 0 || has_exited(last.leader);
  if ((is_free && plan.members[0] == self_) ||
      now_ - stalled_since >= timing_.heartbeat * (2 + last.round + turn)) {
    promise({last.round + 1, self_});
  }
}

// For the leader, once a quorum has promised. A proposal that may have been chosen must be kept.
void Consensus::propose(const std::optional<Configuration>& plan) {
  const Vote* latest = &vote();
  const auto compare = [&](const Vote& other) {
    if (other.accepted > latest->accepted) latest = &other;
  };
  for (const auto& [id, last] : mine_.exited) compare(last);
  for (const auto& [id, peer] : peers_) {
    if (peer.status) compare(peer.status->record.vote);
  }
  const std::optional<Configuration> proposal =
      latest->accepted.round > 0 ? std::optional(latest->proposal) : plan;
  if (!proposal) return;
  vote().proposal = *proposal;
  vote().accepted = vote().promised;
  output_.must_record = true;
  tell_everyone();
}

void Consensus::seek_successor() {
  update_view();
  const std::optional<Configuration> plan = plan_successor();
  if (plan) start_ballot_if_due(*plan);
  const Ballot ballot = vote().promised;
  if (ballot.round > 0 && ballot.leader == self_ && vote().accepted != ballot &&
      has_quorum_of([&](const Vote& other) { return other.promised == ballot; })) {
    propose(plan);
  }
  if (ballot.round > 0 && vote().accepted == ballot &&
      has_quorum_of([&](const Vote& other) { return other.accepted == ballot; })) {
    return adopt(Configuration(vote().proposal));
  }

  const bool has_hope =
      plan || awaits_views() || std::ranges::any_of(peers_, [&](const auto& entry) {
        return is_awaited(entry.first) && may_still_answer(entry.second);
      });
  hopeless_since_ = has_hope ? std::nullopt : std::optional(hopeless_since_.value_or(now_));
  if (hopeless_since_ && now_ - *hopeless_since_ >= timing_.quorum_wait) state_ = State::kNoQuorum;
}

// ---- Moving to the successor ----

void Consensus::adopt(const Configuration& next) {
  for (const Members& told : {configuration().members, grown_.members}) {
    for (const MemberId id : told) output_.recipients.insert(id);
  }
  Status fresh;
  fresh.record.configuration = next;
  fresh.sequence = mine_.sequence;
  std::map<MemberId, Peer> peers;
  for (const MemberId id : next.members) {
    if (id == self_) continue;
    if (has_exited(id)) fresh.exited[id] = {};
    const bool stays_unreachable = is_voter_ && peers_.contains(id) && is_unreachable(peers_[id]);
    peers[id] = {{}, now_, {}, stays_unreachable ? 2 : 0};
  }
  mine_ = std::move(fresh);
  peers_ = std::move(peers);
  grown_ = {};
  stalled_since_ = hopeless_since_ = disputed_since_ = std::nullopt;
  is_voter_ = includes(next.members, self_);
  if (!is_voter_) state_ = State::kLeftOut;
  output_.must_record = true;
  tell_everyone();
}

void Consensus::await_readiness() {
  bool are_all_ready = true;
  for (const auto& [id, peer] : peers_) {
    if (peer.status) continue;
    if (has_exited(id) || is_unreachable(peer)) return request_change();
    are_all_ready = false;
  }
  if (!mine_.exited.empty()) return request_change();
  if (are_all_ready) state_ = State::kAgreed;
}

Consensus::Output Consensus::advance(Time elapsed) {
  now_ += elapsed;
  if (state_ == State::kRunning && is_voter_) {
    if (mine_.wants_change) seek_successor();
    if (!mine_.wants_change && state_ == State::kRunning) await_readiness();
    if (now_ - last_told_everyone_ >= timing_.heartbeat) tell_everyone();
  }
  return take_output();
}

Consensus::Output Consensus::withdraw() {
  if (is_voter_) {
    request_change();
    mine_.exited[self_] = vote();
    tell_everyone();
  }
  state_ = State::kLeftOut;
  return take_output();
}

Consensus::Output Consensus::take_output() {
  if (std::exchange(tells_everyone_, false)) {
    for (const auto& [id, peer] : peers_) {
      if (!has_exited(id)) output_.recipients.insert(id);
    }
    last_told_everyone_ = now_;
  }
  output_.recipients.erase(self_);
  if (!output_.recipients.empty()) ++mine_.sequence;
  return std::exchange(output_, {});
}

}  // namespace ddpffi
