#include "elastic/succession.h"

#include <algorithm>
#include <array>

#include "base/wire.h"
#include "diagnostics/launcher_report.h"

namespace ddpffi {
namespace {

Consensus::Timing timing_for(Millis timeout, int64_t size) {
  // Every member tells every other, so a large group does that less often.
  const Millis heartbeat = std::min(Millis(std::max<int64_t>(200, 4 * size)), timeout / 4);
  return {timeout, std::min(timeout, Millis(2000)), std::max(heartbeat, Millis(10)),
          std::min(timeout, Millis(5000))};
}

MemberId own_id(const PeerTable& table) { return table.configuration().members[table.rank()]; }

std::optional<int64_t> rank_of(const PeerTable& table, MemberId id) {
  const std::vector<MemberId>& members = table.configuration().members;
  const auto place = std::ranges::find(members, id);
  return place == members.end() ? std::nullopt : std::optional(place - members.begin());
}

// All that a learner knows of the configuration before `grown`, and all that it needs.
Configuration before_growth(Configuration grown, int64_t member_count) {
  --grown.epoch;
  grown.members.resize(member_count);
  return grown;
}

}  // namespace

Succession::Succession(std::shared_ptr<PeerTable> parent, std::shared_ptr<PeerTable> grown,
                       Millis timeout)
    : parent_(std::move(parent)),
      current_(parent_),
      grown_(std::move(grown)),
      timing_(timing_for(timeout, parent_->size())),
      consensus_(own_id(*parent_), parent_->configuration(), timing_) {
  if (grown_) consensus_.offer_growth(grown_->configuration());
  // The ranks on which the failed call has timed out do not get a second full timeout.
  const std::optional<Error> failure = parent_->health().failure();
  for (const int64_t rank :
       failure && failure->code() == DDP_ERROR_TIMEOUT ? failure->ranks() : Ranks()) {
    if (rank < parent_->size()) consensus_.suspect(parent_->configuration().members[rank]);
  }
}

Succession::Succession(std::shared_ptr<PeerTable> grown, int64_t member_count, Millis timeout)
    : grown_(std::move(grown)),
      timing_(timing_for(timeout, grown_->size())),
      consensus_(own_id(*grown_), before_growth(grown_->configuration(), member_count), timing_) {}

std::shared_ptr<PeerTable> Succession::agree() {
  if (current_) {
    current_->claim_succession();
    current_->repeat_failure();
    consensus_.request_change();
  }
  Deadline as_learner(2 * timing_.timeout);
  Clock::time_point last_poll = Clock::now();
  for (uint64_t seen = 0;;) {
    poll_interrupt();
    // Time for which this process was stopped must not count as the others' silence.
    const auto elapsed = std::chrono::floor<Millis>(Clock::now() - last_poll);
    last_poll += elapsed;
    // Read this first: a member that admits a newcomer says so before it can fail the group.
    const bool is_turned_away = !current_ && (grown_->health().troubled() || as_learner.expired());
    const int64_t sequence = consensus_.status().sequence;
    take_inputs();
    carry_out(consensus_.advance(std::min(elapsed, 3 * kPollInterval)));

    if (consensus_.state() == Consensus::State::kAgreed) return current_;
    if (consensus_.state() == Consensus::State::kNoQuorum) throw no_quorum_error();
    if (consensus_.state() == Consensus::State::kLeftOut || (is_turned_away && !current_)) {
      throw Error(DDP_ERROR_ABORTED,
                  {name_rank(first_->rank()), " was left out of the group, which has gone on ",
                   "without it: it did not answer in time, or could not be reached"},
                  {first_->rank()});
    }
    if (consensus_.status().sequence != sequence) continue;
    (current_ ? current_ : grown_)->await_change(seen, Millis(10));
  }
}

void Succession::withdraw() {
  const Error error(DDP_ERROR_INTERNAL, "it gave up on changing the group");
  for (const auto& table : {current_, grown_}) {
    if (table) table->fail(error);
  }
  // If the vote cannot be recorded, the others find this rank silent instead.
  catch_error([&] { carry_out(consensus_.withdraw()); });
}

Ranks Succession::first_ranks_of(const std::vector<MemberId>& ids) const {
  Ranks ranks;
  for (const MemberId id : ids) {
    if (const auto rank = rank_of(*first_, id)) ranks.push_back(*rank);
  }
  return ranks;
}

void Succession::take_inputs() {
  if (current_) follow_links();
  if (current_ && current_ == parent_) ask_who_is_working();
  for (const auto& table : {current_, grown_}) {
    if (table) receive_on(*table);
  }
  for (const auto& [id, vote] : consensus_.status().exited) known_exits_.insert(id);
}

// A message starts with its sender's id, since the sender may not be in this group any more.
void Succession::receive_on(PeerTable& table) {
  for (const auto& [rank, bytes] : table.mesh().take_membership_messages(table.lineage())) {
    Reader in(bytes);
    const auto sender = in.read<MemberId>();
    consensus_.receive(sender, in.read<Consensus::Status>());
  }
}

void Succession::follow_links() {
  constexpr Millis kPauseBetweenRelinks{50};
  PeerTable& table = *current_;
  Mesh& mesh = table.mesh();
  const std::vector<MemberId>& ids = table.configuration().members;
  Ranks failed;
  for (int64_t rank = 0; rank < table.size(); ++rank) {
    if (rank == table.rank() || consensus_.status().exited.contains(ids[rank])) continue;
    const int64_t peer = table.global_ranks()[rank];
    const int64_t failures = mesh.link_failures(peer);
    const bool has_ended = mesh.has_link_ended(peer);
    // Links that ended before this change and were replaced do not count.
    int64_t& told = failures_.try_emplace(peer, failures - (has_ended ? 1 : 0)).first->second;
    for (; told < failures; ++told) consensus_.note_link_failure(ids[rank]);
    if (has_ended || (failures > 0 && next_relink_.contains(peer))) failed.push_back(rank);
    if (has_ended && Clock::now() >= next_relink_[peer]) {
      next_relink_[peer] = Clock::now() + kPauseBetweenRelinks;
      mesh.relink(peer);
    }
  }
  // Testimony may move the consensus to a later epoch, of which these witnesses may know nothing.
  const auto testify = [&](int64_t rank, const Consensus::Record& last) {
    if (consensus_.configuration().epoch != table.configuration().epoch) return;
    consensus_.receive_testimony(ids[rank], last);
  };
  for (const auto& [rank, bytes] : witnesses_.ask(table, failed)) {
    testify(rank, bytes.empty() ? Consensus::Record() : decode<Consensus::Record>(bytes));
  }
  for (const int64_t rank : table.abstainers()) testify(rank, {});
}

void Succession::ask_who_is_working() {
  if (Clock::now() < next_query_) return;
  next_query_ = Clock::now() + timing_.heartbeat;
  const int64_t answered = std::exchange(query_, INT64_MAX);
  for (int64_t rank = 0; const MemberId id : parent_->configuration().members) {
    if (answered != 0 && parent_->is_working(rank, answered)) consensus_.note_working(id);
    if (consensus_.is_awaited(id)) query_ = std::min(query_, parent_->ask(rank));
    ++rank;
  }
}

void Succession::carry_out(const Consensus::Output& output) {
  // The ranks that a new configuration leaves out are told through the tables that had them.
  const std::array tables{current_, grown_, first_};
  if (output.must_record) {
    const std::string record = encode(consensus_.status().record);
    for (const auto& table : {current_, grown_}) {
      if (!table) continue;
      table->mesh().vote_log().record(table->lineage(), record);
      // The ranks of this host may have read the log already.
      if (table->mesh().is_closed()) fail(DDP_ERROR_CLOSED, "the process group is closed");
    }
  }
  // A peer may send to the new table as soon as it has our status, so the table comes first.
  const Configuration& next = consensus_.configuration();
  const int64_t known_epoch =
      current_ ? current_->configuration().epoch : grown_->configuration().epoch - 1;
  if (next.epoch != known_epoch && consensus_.is_member(own_id(*first_))) move_to(next);
  if (consensus_.status().wants_change && current_ != parent_) {
    current_->claim_succession();
    current_->fail(Error(DDP_ERROR_PEER_LOST, "another rank was lost meanwhile"));
  }

  if (output.recipients.empty()) return;
  const std::string message = encode(own_id(*first_)) + encode(consensus_.status());
  for (const MemberId id : output.recipients) {
    for (const auto& table : {current_, tables[0], tables[1], tables[2]}) {
      const auto rank = table ? rank_of(*table, id) : std::nullopt;
      if (!rank) continue;
      table->mesh().send(table->global_ranks()[*rank], table->lineage(), Topic::kMembership,
                         {message}, Mesh::kNow, -1);
      break;
    }
  }
}

void Succession::move_to(const Configuration& next) {
  if (current_) report_ends(next);
  const std::shared_ptr<PeerTable> previous = current_;
  const bool has_grown = grown_ && next.mesh == grown_->configuration().mesh;
  if (has_grown) {
    failures_.clear();
    next_relink_.clear();
  }
  const bool is_offered = has_grown && next == grown_->configuration();
  current_ = is_offered ? grown_ : (has_grown ? grown_ : current_)->make_successor(next);
  // A growth that succeeds leaves the parent working, for the calls that it still has pending.
  for (const auto& passed : {previous, std::exchange(grown_, nullptr)}) {
    if (!passed || is_offered) continue;
    passed->claim_succession();
    passed->fail(Error(DDP_ERROR_PEER_LOST, "a rank was lost while the group was changing"));
  }
}

void Succession::report_ends(const Configuration& next) const {
  for (int64_t rank = 0; const MemberId id : current_->configuration().members) {
    const PeerInfo& info = current_->info(rank++);
    if (std::ranges::count(next.members, id) > 0) continue;
    report_end_reason(known_exits_.contains(id) ? EndReason::kDeparted : EndReason::kDropped,
                      info.launched_rank, info.pid);
  }
}

Error Succession::no_quorum_error() const {
  const std::vector<MemberId> missing = consensus_.unaccounted();
  for (const MemberId id : missing) {
    const std::optional<int64_t> rank = rank_of(*current_, id);
    if (!rank || current_->mesh().link_failures(current_->global_ranks()[*rank]) > 0) continue;
    report_end_reason(EndReason::kSilent, current_->info(*rank).launched_rank,
                      current_->info(*rank).pid);
  }
  const Ranks ranks = first_ranks_of(missing);
  const int64_t newcomers = std::ssize(missing) - std::ssize(ranks);
  const int64_t counted = current_->size() - std::ssize(consensus_.status().exited);
  return {DDP_ERROR_PEER_LOST,
          {"the group cannot go on: ", name_ranks(ranks),
           newcomers > 0 ? concat(ranks.empty() ? "" : " and ", newcomers, " that had just joined")
                         : "",
           " could not be reached but may be running, and ", counted - std::ssize(missing), " of ",
           counted, " is no majority. A rank counts as exited only if a rank of its own host, or ",
           "its launcher under `ddpffi run`, has seen the exit"},
          ranks};
}

}  // namespace ddpffi
