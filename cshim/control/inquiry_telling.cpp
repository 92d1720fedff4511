// What people get to see of an inquiry.
#include <algorithm>

#include "control/inquiry.h"
#include "control/team.h"

namespace ddpffi {

Text Inquiry::explain(const Case& wait, const Ranks& late) {
  const auto lock = lookout_->lock();
  const bool is_call = &wait == &call_;
  const auto is_current = [&](const auto& waiting) {
    return waiting && waiting->since == wait.since;
  };
  if (!(is_call ? is_current(logbook_.call_wait()) : is_current(logbook_.message_wait())))
    return {};
  const Ranks named = in_job(late);
  const Hop& hop = wait.trail.first();
  const auto is_awaited = [&](int64_t rank) { return std::ranges::count(hop.awaited, rank) > 0; };
  if (hop.cause == Hop::kUnknown || !std::ranges::all_of(named, is_awaited)) return {};
  const bool is_renumbered = !std::ranges::equal(job_ranks_, all_ranks(roster_.size()));
  const std::string rest = wait.trail.describe_after(named);
  const bool goes_on = wait.trail != Trail(hop);
  Text text(is_renumbered && goes_on ? ", in the job's numbers " + name_ranks(named).str() : "",
            rest);
  const Report* report = is_call ? report_of(wait.followed, wait) : nullptr;
  if (report != nullptr && report->history) {
    text.add(explain_late_history(roster_.rank(), ToldHistory(logbook_.history()), wait.followed,
                                  *report->history));
  }
  return text;
}

void Inquiry::warn_if_due(Case& wait, Clock::time_point now, Lookout::Warnings& warnings) {
  const Clock::duration age = now - wait.earliest_since;
  if (!wait.is_open || !wait.is_solved || age < wait.alarm.next()) return;
  // A trail that is still growing would name the wrong rank.
  const bool is_settled = now - wait.trail_changed > Millis(400);
  if (!is_settled && age < wait.alarm.next() + std::chrono::seconds(3)) return;
  const Millis mark = wait.alarm.ring(age);
  // Another rank has spoken of a mark that passed before this one came.
  if (!wait.is_speaker || wait.earliest_since + mark < wait.since) return;
  // A rank that waits for this one tells the whole story. In a cycle all do, so the lowest speaks.
  const Ranks cycle = wait.trail.deadlock();
  const bool leads_cycle = !cycle.empty() && std::ranges::min(cycle) == job_rank_;
  if (!leads_cycle && trail_of_this_rank() == wait.trail &&
      first_follower(wait.earliest_since, now) != kNobody) {
    return;
  }
  warnings.push_back(concat(name_rank(wait.earliest).str(), " has waited ", describe(mark), " in ",
                            wait.trail.first().call, " for ", wait.trail.describe_awaited()));
}

void Inquiry::measure_waiting(Clock::time_point now) {
  constexpr std::chrono::seconds kRecent{5};
  if (logbook_.calls() == 0 && logbook_.is_in_call()) return;
  if (!samples_.empty() && now - samples_.back().when < kRecent / 10) return;
  samples_.push_back({now, logbook_.time_waited(now)});
  const Sample oldest = samples_.front();
  if (now == oldest.when) return;
  permille_waiting_ = std::clamp<int64_t>(
      1000 * (samples_.back().waited - oldest.waited) / (now - oldest.when), 0, 1000);
  if (now - oldest.when >= kRecent) samples_.pop_front();
}

Json Inquiry::describe_case(const Case& wait) const {
  const Hop& hop = wait.trail.first();
  return Json::object({{"call", hop.call},
                       {"since", in_seconds(wait.since.time_since_epoch())},
                       {"blocks", hop.blocks},
                       {"waits_for", hop.awaited},
                       {"ends_at", hop.cause == Hop::kUnknown ? Ranks() : wait.trail.ends()},
                       {"deadlock", wait.trail.deadlock()},
                       {"awaited", wait.trail.describe_awaited()}});
}

// Those on other hosts of which there is fresh news.
Json Inquiry::describe_far_peers(Clock::time_point now) const {
  std::vector<Json> entries;
  for (const auto& [peer, known] : peers_) {
    if (roster_.leader_of(peer) == roster_.leader_of(roster_.rank())) continue;
    if (now - known.last_asked > std::chrono::seconds(5) + survey_interval()) continue;
    if (is_silent(peer, now)) {
      if (is_out_of_reach(peer, now)) continue;
      entries.push_back(Json::object({{"rank", job_ranks_[peer]}, {"answers", false}}));
    } else if (const std::optional<Report>& report = known.report) {
      const Trail& trail = report->trail;
      entries.push_back(
          Json::object({{"rank", job_ranks_[peer]},
                        {"answers", true},
                        {"heard", in_seconds(report->heard.time_since_epoch())},
                        {"call", trail.empty() ? Json() : trail.first().call},
                        {"waits_for", trail.empty() ? Ranks() : trail.first().awaited},
                        {"calls", report->calls_in_all},
                        {"bytes", report->bytes_in_all},
                        {"permille_waiting", report->permille_waiting}}));
    }
  }
  return entries;
}

Json Inquiry::page_entry(Clock::time_point now) const {
  const Case& wait = message_.is_open ? message_ : call_;
  const std::optional<Error> failure = roster_.health().failure();
  const bool is_in_call = logbook_.is_in_call() && !failure;
  return Json::object({
      {"job", job_},
      {"rank", job_rank_},
      {"size", job_size_},
      {"wait", wait.is_open ? describe_case(wait) : Json()},
      {"members", job_ranks_},
      {"calls", logbook_.calls() + logbook_.messages()},
      {"bytes", logbook_.bytes()},
      {"permille_waiting", samples_.size() > 2 ? Json(permille_waiting_) : Json()},
      {"call", is_in_call ? logbook_.last_call().describe(logbook_.calls()) + of_group_ : Json()},
      {"failure", failure && failure->code() != DDP_ERROR_CLOSED ? failure->what() : Json()},
      {"far_peers", describe_far_peers(now)},
  });
}

}  // namespace ddpffi
