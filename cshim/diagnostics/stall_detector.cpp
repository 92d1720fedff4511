#include "diagnostics/stall_detector.h"

#include <algorithm>

#include "base/hash.h"
#include "base/wire.h"
#include "control/rank_set.h"

namespace ddpffi {
namespace {

using std::chrono::seconds;

uint64_t number_of_this_thread() {
  static std::atomic<uint64_t> count{0};
  thread_local const uint64_t number = ++count;
  return number;
}

// How old a wait must be before the first query. Queries must not add to the load of a large job
// that is merely slow.
Millis query_delay(int64_t ranks) {
  return std::min<Millis>(Millis(ranks * ranks / 2), seconds(15));
}

// Indexed by rank of the mesh. Unless all ranks are already in one job, the mesh is a new job.
std::vector<JobPlace> places_in_job(const Topology& topology) {
  std::vector<JobPlace> places;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    const std::optional<JobPlace>& place = topology.info(rank).place;
    if (!place || (rank > 0 && place->job != places[0].job)) break;
    places.push_back(*place);
  }
  if (std::ssize(places) == topology.size()) return places;
  const std::string job = std::to_string(Hash().add(topology.info(0).secret).value());
  places.clear();
  for (const int64_t rank : all_ranks(topology.size())) {
    places.push_back({job, topology.size(), rank});
  }
  return places;
}

}  // namespace

StallDetector::StallDetector(PeerTable& peer_table)
    : peer_table_(peer_table),
      forming_thread_(number_of_this_thread()),
      survey_interval_(seconds(1) + 4 * query_delay(peer_table.size())),
      job_size_(peer_table.size()),
      job_ranks_(peer_table.global_ranks()),
      others_(all_ranks(peer_table.size())) {
  std::erase(others_, peer_table.rank());
  if (peer_table.has_links()) {
    const std::vector<JobPlace> places = places_in_job(peer_table.topology());
    job_ = places[0].job;
    job_size_ = places[0].size;
    for (int64_t& rank : job_ranks_) rank = places[rank].rank;
  } else {
    job_ = "stock " + random_token();
  }
  job_rank_ = job_ranks_[peer_table.rank()];
  if (peer_table.size() < job_size_) of_group_ = " of the group of " + name_ranks(job_ranks_).str();
  // The monitor's thread may call inspect() at once, so monitor_ is set under its lock.
  const auto monitor = Monitor::add(*this);
  const auto lock = monitor->lock();
  monitor_ = monitor;
}

std::optional<JobPlace> StallDetector::place_of_this_thread() {
  const auto monitor = Monitor::current();
  if (!monitor) return std::nullopt;
  for (const auto lock = monitor->lock(); Subject* subject : monitor->subjects()) {
    const auto* group = dynamic_cast<StallDetector*>(subject);
    if (group != nullptr && group->forming_thread_ == number_of_this_thread() &&
        group->peer_table_.has_links() && !group->peer_table_.health().failure()) {
      return JobPlace{group->job_, group->job_size_, group->job_rank_};
    }
  }
  return std::nullopt;
}

Json StallDetector::inspect(Clock::time_point now, Monitor::Warnings& warnings) {
  if (!monitor_) return page_entry(now);
  call_.is_active = message_.is_active = false;
  if (!peer_table_.health().failure()) {
    if (const auto wait = call_log_.call_wait()) trace_call(*wait, now);
    if (const auto wait = call_log_.message_wait()) trace_message(*wait, now);
    for (Stall* wait : {&call_, &message_}) warn_if_due(*wait, now, warnings);
    // If a leader spends over a tenth of its time waiting, the straggler may be on another host. So
    // it surveys the other hosts' ranks for the status page.
    const int64_t rank = peer_table_.rank();
    if (permille_waiting_ <= 100 || peer_table_.leader_of(rank) != rank) {
      next_survey_ = now + survey_interval_;
    } else if (now >= next_survey_) {
      next_survey_ = now + survey_interval_;
      for (const int64_t peer : others_) {
        if (peer_table_.leader_of(peer) != rank) ask(peer, nullptr, now);
      }
    }
  }
  measure_waiting(now);
  measure_pause(now);
  collect_timelines(now);
  return page_entry(now);
}

void StallDetector::activate(Stall& wait, Clock::time_point since) const {
  if (wait.since != since) {
    wait = Stall();
    wait.since = since;
    wait.schedule = WarningSchedule(warn_after_);
  }
  wait.is_active = true;
  wait.is_explained = wait.is_reporter = true;
  wait.earliest = job_rank_;
  wait.earliest_since = since;
}

void StallDetector::trace_call(const CallLog::CallWait& wait, Clock::time_point now) {
  activate(call_, wait.since);
  WaitEdge edge{job_rank_, wait.call.describe(wait.number) + of_group_, wait.blocks};
  if (!peer_table_.has_links()) return build_chain(call_, edge, {}, now);
  const GonePeers gone = peer_table_.health().gone();
  Ranks late;
  int64_t silent = 0;
  for (const int64_t peer : others_) {
    if (gone.contains(peer) || is_out_of_reach(peer, now)) continue;
    const Report* report = report_of(peer, call_);
    if (is_silent(peer, now)) {
      late.push_back(peer);
      ++silent;
    } else if (report == nullptr) {
      call_.is_explained = false;
    } else if (report->calls < wait.number) {
      late.push_back(peer);
    } else if (report->calls == wait.number && report->age) {
      if (peer < peer_table_.rank()) call_.is_reporter = false;
      // The warning names another rank only if that one came at least a second earlier.
      if (const auto since = report->heard - *report->age;
          since < call_.earliest_since - seconds(1)) {
        call_.earliest = job_ranks_[peer];
        call_.earliest_since = since;
      }
    }
  }
  if (call_.is_explained) {
    edge.cause = late.empty()                 ? WaitEdge::kUnderWay
                 : silent == 0                ? WaitEdge::kNotCalled
                 : silent == std::ssize(late) ? WaitEdge::kSilent
                                              : WaitEdge::kSilentOrLate;
  }
  build_chain(call_, edge, call_.is_explained && !late.empty() ? late : wait.missing, now);
  ask_if_due(call_, others_, now);
}

void StallDetector::trace_message(const MessageWait& wait, Clock::time_point now) {
  activate(message_, wait.since);
  WaitEdge edge{job_rank_, concat(wait.call.describe(), " with tag ", wait.tag, of_group_)};
  if (wait.peer == DDP_ANY_SOURCE && others_.size() != 1) {
    edge.cause = WaitEdge::kAnySender;
    return build_chain(message_, edge, others_, now);
  }
  const int64_t peer = wait.peer == DDP_ANY_SOURCE ? others_[0] : wait.peer;
  if (is_silent(peer, now)) {
    edge.cause = is_out_of_reach(peer, now) ? WaitEdge::kUnknown : WaitEdge::kSilent;
  } else if (const Report* report = report_of(peer, message_)) {
    edge.cause = wait.is_moving ? WaitEdge::kUnderWay
                 : wait.is_send ? WaitEdge::kNotReceived
                                : WaitEdge::kNotSent;
    message_.is_reporter = report->first_follower == kNobody || report->first_follower >= job_rank_;
  } else {
    message_.is_explained = !peer_table_.has_links();
  }
  build_chain(message_, edge, {peer}, now);
  ask_if_due(message_, {peer}, now);
}

// Extends `edge` with the chain of one awaited rank: one that leads to a deadlock if there is any,
// or else the first that is waiting too.
void StallDetector::build_chain(Stall& wait, WaitEdge edge, const Ranks& awaited,
                                Clock::time_point now) {
  edge.awaited = renumber(awaited, job_ranks_);
  WaitChain chain(edge);
  wait.followed = kNobody;
  bool leads_on = false;
  for (const int64_t peer : edge.cause >= WaitEdge::kSilentOrLate ? awaited : Ranks()) {
    const Report* report = report_of(peer, wait);
    if (report == nullptr || is_silent(peer, now)) continue;
    if (wait.followed == kNobody) wait.followed = peer;
    if (report->chain.empty()) continue;
    WaitChain longer(edge, report->chain);
    if (leads_on && (!chain.deadlock().empty() || longer.deadlock().empty())) continue;
    chain = std::move(longer);
    wait.followed = peer;
    leads_on = true;
  }
  if (chain != wait.chain) wait.chain_changed = now;
  wait.chain = std::move(chain);
}

// In a large group the later ranks ask seldom, so that the total number of queries stays small.
void StallDetector::ask_if_due(Stall& wait, const Ranks& peers, Clock::time_point now) {
  const Clock::duration age = now - wait.since;
  const int64_t count = std::ssize(peers);
  const auto pause =
      (std::clamp<Clock::duration>(age / 8, Millis(80), seconds(1)) + Millis(count)) *
      (1 + (count > 1 ? peer_table_.rank() * count / 256 : 0));
  if (age < 2 * pause || age < query_delay(count) || now < wait.next_queries) return;
  wait.next_queries = now + pause;
  for (const int64_t peer : peers) ask(peer, &wait, now);
}

void StallDetector::ask(int64_t peer, const Stall* wait, Clock::time_point now) {
  if (!peer_table_.has_links()) return;
  Peer& known = peers_[peer];
  // Repeat an unanswered query only seldom. Queries pile up for a stopped rank, but one may have
  // been dropped while the group formed.
  if (known.unanswered_since && now - known.last_asked < seconds(5)) return;
  known.last_asked = now;
  if (!known.unanswered_since) known.unanswered_since = now;
  Query query{now};
  if (wait != nullptr && wait->followed == peer) query = {now, now - wait->since, wait == &call_};
  peer_table_.relay(peer, Topic::kStallQuery, encode(query));
}

void StallDetector::on_message(int64_t peer, const Message& message) {
  const auto lock = monitor_->lock();
  if (message.topic == Topic::kStallQuery) return answer(peer, decode<Query>(message.body));
  auto reply = decode<Reply>(message.body);
  if (!reply.timeline.empty()) {
    // The hosts' clocks differ. The peer took it just after our query, to within the latency.
    timelines_[peer] = {reply.asked, std::move(reply.timeline)};
    return;
  }
  Peer& known = peers_[peer];
  if (!reply.history && known.report && known.report->calls == reply.calls) {
    reply.history = std::move(known.report->history);
  }
  known.report = Report{std::move(reply), Clock::now()};
  known.unanswered_since.reset();
}

void StallDetector::answer(int64_t peer, const Query& query) {
  const Clock::time_point now = Clock::now();
  const auto wait = call_log_.call_wait();
  Reply reply{query.asked, wait ? wait->number : call_log_.calls()};
  if (query.timeline_length > 0)
    reply.timeline = timeline_of_this_rank(query.timeline_length).groups;
  if (wait) reply.age = std::max(now - wait->since, Clock::duration());
  if (query.followers_age) {
    const Clock::time_point since = now - *query.followers_age;
    followers_[job_ranks_[peer]] = {now, since};
    reply.first_follower = first_follower(since, now);
  }
  for (const StallDetector* group : groups_of_this_rank()) {
    reply.calls_in_all += group->call_log_.calls() + group->call_log_.messages();
    reply.bytes_in_all += group->call_log_.bytes();
    reply.permille_waiting += group->permille_waiting_;
    reply.permille_held_up += group->permille_held_up_;
  }
  reply.chain = chain_of_this_rank();
  if (query.wants_history) reply.history.emplace(call_log_.history());
  peer_table_.relay(peer, Topic::kStallReply, encode(reply));
}

const StallDetector::Report* StallDetector::report_of(int64_t peer, const Stall& wait) const {
  if (!peers_.contains(peer)) return nullptr;
  const std::optional<Report>& report = peers_.at(peer).report;
  return report && report->asked > wait.since ? &*report : nullptr;
}

bool StallDetector::is_silent(int64_t peer, Clock::time_point now) const {
  const auto known = peers_.find(peer);
  if (known == peers_.end()) return false;
  const Clock::time_point since =
      std::max(known->second.unanswered_since.value_or(now), monitor_->resumed());
  return now - since > Millis(400 + peer_table_.size());
}

bool StallDetector::is_out_of_reach(int64_t peer, Clock::time_point now) const {
  const auto is_silent_now = [&](int64_t rank) { return is_silent(rank, now); };
  return is_silent_now(peer) && peer_table_.is_behind_silent_leader(peer, is_silent_now);
}

std::vector<StallDetector*> StallDetector::groups_of_this_rank() const {
  std::vector<StallDetector*> groups;
  for (Subject* subject : monitor_->subjects()) {
    auto* group = dynamic_cast<StallDetector*>(subject);
    if (group != nullptr && group->job_rank_ == job_rank_ && group->job_ == job_) {
      groups.push_back(group);
    }
  }
  return groups;
}

// The chain of this rank's oldest blocking wait, in any group, that has not ended since inspect().
WaitChain StallDetector::chain_of_this_rank() const {
  const Stall* oldest = nullptr;
  const auto consider = [&](const Stall& wait, const auto& now_waiting) {
    if (wait.is_active && now_waiting && now_waiting->since == wait.since &&
        wait.chain.first().blocks && (oldest == nullptr || wait.since < oldest->since)) {
      oldest = &wait;
    }
  };
  for (const StallDetector* group : groups_of_this_rank()) {
    consider(group->message_, group->call_log_.message_wait());
  }
  // A thread that waits for a message is not waiting for a collective in the background.
  if (oldest != nullptr) return oldest->chain;
  for (const StallDetector* group : groups_of_this_rank()) {
    consider(group->call_, group->call_log_.call_wait());
  }
  return oldest != nullptr ? oldest->chain : WaitChain();
}

// The lowest follower whose wait began before `since` or shortly after, so that its warning is due
// too. Returns kNobody if there is none.
int64_t StallDetector::first_follower(Clock::time_point since, Clock::time_point now) const {
  int64_t first = kNobody;
  for (const StallDetector* group : groups_of_this_rank()) {
    for (const auto& [rank, follower] : group->followers_) {
      if (now - follower.heard < seconds(3) &&
          follower.since < since + std::max<Clock::duration>(seconds(1), (now - since) / 4) &&
          (first == kNobody || rank < first)) {
        first = rank;
      }
    }
  }
  return first;
}

Text StallDetector::explain_timeout(WaitKind kind, const Ranks& late) {
  const auto lock = monitor_->lock();
  const bool is_call = kind == WaitKind::kCollective;
  const Stall& wait = is_call ? call_ : message_;
  const auto is_current = [&](const auto& waiting) {
    return waiting && waiting->since == wait.since;
  };
  if (!(is_call ? is_current(call_log_.call_wait()) : is_current(call_log_.message_wait())))
    return {};
  const Ranks named = renumber(late, job_ranks_);
  const WaitEdge& edge = wait.chain.first();
  const auto is_awaited = [&](int64_t rank) { return edge.awaits(rank); };
  if (edge.cause == WaitEdge::kUnknown || !std::ranges::all_of(named, is_awaited)) return {};
  const bool is_renumbered = !std::ranges::equal(job_ranks_, all_ranks(peer_table_.size()));
  const bool goes_on = wait.chain != WaitChain(edge);
  Text text(is_renumbered && goes_on ? ", in the job's numbers " + name_ranks(named).str() : "",
            wait.chain.describe_after(named));
  const Report* report = is_call ? report_of(wait.followed, wait) : nullptr;
  if (report != nullptr && report->history) {
    text.add(explain_late_history(peer_table_.rank(), call_log_.history(), wait.followed,
                                  *report->history));
  }
  return text;
}

void StallDetector::warn_if_due(Stall& wait, Clock::time_point now, Monitor::Warnings& warnings) {
  const Clock::time_point since = std::max(wait.earliest_since, monitor_->resumed());
  const Clock::duration age = now - since;
  if (!wait.is_active || !wait.is_explained || age < wait.schedule.next()) return;
  // A chain that is still growing would name the wrong rank.
  const bool is_settled = now - wait.chain_changed > Millis(400);
  if (!is_settled && age < wait.schedule.next() + std::chrono::seconds(3)) return;
  const Millis mark = wait.schedule.advance(age);
  // If the mark passed before this rank came, another rank has already warned of it.
  if (!wait.is_reporter || since + mark < wait.since) return;
  // Leave the warning to a follower, whose chain includes ours. In a cycle every rank has a
  // follower, so the lowest rank warns.
  const Ranks cycle = wait.chain.deadlock();
  const bool leads_cycle = !cycle.empty() && std::ranges::min(cycle) == job_rank_;
  if (!leads_cycle && chain_of_this_rank() == wait.chain &&
      first_follower(wait.earliest_since, now) != kNobody) {
    return;
  }
  warnings.push_back(concat(name_rank(wait.earliest).str(), " has waited ", describe(mark), " in ",
                            wait.chain.first().call, " for ", wait.chain.describe_awaited()));
}

}  // namespace ddpffi
