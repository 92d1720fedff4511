// The part of StallDetector that makes its entry on the status page.
#include <algorithm>

#include "base/wire.h"
#include "diagnostics/stall_detector.h"

namespace ddpffi {

void StallDetector::measure_waiting(Clock::time_point now) {
  constexpr std::chrono::seconds kRecent{5};
  if (call_log_.calls() == 0 && call_log_.is_in_call()) return;
  if (!samples_.empty() && samples_.front().when < monitor_->resumed()) samples_.clear();
  if (!samples_.empty() && now - samples_.back().when < kRecent / 10) return;
  samples_.push_back({now, call_log_.time_waited(now)});
  const Sample oldest = samples_.front();
  if (now == oldest.when) return;
  permille_waiting_ = std::clamp<int64_t>(
      1000 * (samples_.back().waited - oldest.waited) / (now - oldest.when), 0, 1000);
  permille_held_up_ = permille_waiting_ > 0 ? call_log_.permille_held_up(now - oldest.when) : 0;
  if (now - oldest.when >= kRecent) samples_.pop_front();
}

void StallDetector::measure_pause(Clock::time_point now) {
  last_used_ = std::max(last_used_, monitor_->resumed());
  const int64_t calls = call_log_.calls() + call_log_.messages();
  if (calls == calls_seen_ && !call_log_.is_in_call() && !message_.is_active) return;
  // The pause before the first call is the program's start, which says nothing of its steps.
  if (calls_seen_ > 0) longest_pause_ = std::max(longest_pause_, now - last_used_);
  calls_seen_ = calls;
  last_used_ = now;
}

// A rank's oldest group speaks for all its groups, and a leader's also for the other hosts' ranks.
void StallDetector::collect_timelines(Clock::time_point now) {
  // For all ranks together, so that a large job's replies stay small.
  constexpr int64_t kCallsOfOtherHosts = 64 * CallLog::kKept;
  if (!monitor_->wants_timeline() || groups_of_this_rank()[0] != this) return timelines_.clear();
  const int64_t rank = peer_table_.rank();
  if (timelines_.contains(rank) && now - timelines_.at(rank).taken < std::chrono::seconds(2))
    return;
  timelines_[rank] = timeline_of_this_rank(CallLog::kKept);
  if (!peer_table_.has_links() || peer_table_.leader_of(rank) != rank) return;
  const int64_t length = std::max<int64_t>(kCallsOfOtherHosts / peer_table_.size(), 32);
  for (const int64_t peer : others_) {
    if (peer_table_.leader_of(peer) == rank) continue;
    const Query query{.asked = Clock::now(), .timeline_length = length};
    peer_table_.relay(peer, Topic::kStallQuery, encode(query));
  }
}

StallDetector::Timeline StallDetector::timeline_of_this_rank(int64_t length) const {
  const TickScale now;
  std::vector<Json> groups;
  for (const StallDetector* group : groups_of_this_rank()) {
    const Json calls = group->call_log_.timeline(std::min(length, CallLog::kKept), now);
    groups.push_back(Json::object({{"members", group->job_ranks_}, {"calls", calls}}));
  }
  return {now.time(), Json(groups).text()};
}

Json StallDetector::describe_timelines() const {
  std::vector<Json> entries;
  entries.reserve(timelines_.size());
  for (const auto& [rank, timeline] : timelines_) {
    entries.push_back(Json::object({{"rank", job_ranks_[rank]},
                                    {"taken", in_seconds(timeline.taken.time_since_epoch())},
                                    {"groups", timeline.groups}}));
  }
  return entries;
}

Json StallDetector::describe_stall(const Stall& wait) const {
  const WaitEdge& edge = wait.chain.first();
  return Json::object({{"call", edge.call},
                       {"since", in_seconds(wait.since.time_since_epoch())},
                       {"blocks", edge.blocks},
                       {"waits_for", edge.awaited},
                       {"ends_at", edge.cause == WaitEdge::kUnknown ? Ranks() : wait.chain.ends()},
                       {"deadlock", wait.chain.deadlock()},
                       {"awaited", wait.chain.describe_awaited()}});
}

// The peers on other hosts that were queried recently.
Json StallDetector::describe_far_peers(Clock::time_point now) const {
  std::vector<Json> entries;
  for (const auto& [peer, known] : peers_) {
    if (peer_table_.leader_of(peer) == peer_table_.leader_of(peer_table_.rank())) continue;
    if (now - known.last_asked > std::chrono::seconds(5) + survey_interval_) continue;
    if (is_silent(peer, now)) {
      if (is_out_of_reach(peer, now)) continue;
      entries.push_back(Json::object({{"rank", job_ranks_[peer]}, {"answers", false}}));
    } else if (const std::optional<Report>& report = known.report) {
      const WaitChain& chain = report->chain;
      entries.push_back(
          Json::object({{"rank", job_ranks_[peer]},
                        {"answers", true},
                        {"heard", in_seconds(report->heard.time_since_epoch())},
                        {"call", chain.empty() ? Json() : chain.first().call},
                        {"waits_for", chain.empty() ? Ranks() : chain.first().awaited},
                        {"calls", report->calls_in_all},
                        {"bytes", report->bytes_in_all},
                        {"permille_waiting", report->permille_waiting},
                        {"permille_held_up", report->permille_held_up}}));
    }
  }
  return entries;
}

Json StallDetector::page_entry(Clock::time_point now) const {
  const Stall& wait = message_.is_active ? message_ : call_;
  const std::optional<Error> failure = peer_table_.health().failure();
  const bool is_in_call = call_log_.is_in_call() && !failure;
  return Json::object({
      {"job", job_},
      {"rank", job_rank_},
      {"size", job_size_},
      {"wait", wait.is_active ? describe_stall(wait) : Json()},
      {"members", job_ranks_},
      {"calls", call_log_.calls() + call_log_.messages()},
      {"bytes", call_log_.bytes()},
      {"permille_waiting", samples_.size() > 2 ? Json(permille_waiting_) : Json()},
      {"permille_held_up", permille_held_up_},
      {"last_used", in_seconds(last_used_.time_since_epoch())},
      {"longest_pause", in_seconds(longest_pause_)},
      {"warn_after", in_seconds(warn_after_)},
      {"timelines", describe_timelines()},
      {"call", is_in_call ? call_log_.last_call().describe(call_log_.calls()) + of_group_ : Json()},
      {"failure", failure && failure->code() != DDP_ERROR_CLOSED ? failure->what() : Json()},
      {"far_peers", describe_far_peers(now)},
  });
}

}  // namespace ddpffi
