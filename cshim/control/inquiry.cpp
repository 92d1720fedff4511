// The questions, the answers, and what follows from them.
#include "control/inquiry.h"

#include <algorithm>

#include "base/hash.h"
#include "control/team.h"

namespace ddpffi {
namespace {

using std::chrono::seconds;

uint64_t number_of_this_thread() {
  static std::atomic<uint64_t> count{0};
  thread_local const uint64_t number = ++count;
  return number;
}

// Questions must not add to the load of a large job that is merely slow.
Millis patience_with(int64_t ranks) {
  return std::min<Millis>(Millis(ranks * ranks / 2), seconds(15));
}

struct Place {
  std::string job;
  int64_t size = 0;
  int64_t rank = 0;
};

// By rank of the mesh.
std::vector<Place> places_in_job(const Topology& topology) {
  std::vector<Place> places;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    Reader in(topology.card(rank).place);
    if (in.at_end()) break;
    const Place place{in.text(), in.number(), in.number()};
    if (rank > 0 && place.job != places[0].job) break;
    places.push_back(place);
  }
  if (std::ssize(places) == topology.size()) return places;
  const std::string job = std::to_string(Hash().add(topology.card(0).secret).value());
  places.clear();
  for (const int64_t rank : all_ranks(topology.size())) {
    places.push_back({job, topology.size(), rank});
  }
  return places;
}

}  // namespace

Inquiry::Inquiry(Roster& roster)
    : roster_(roster),
      forming_thread_(number_of_this_thread()),
      job_size_(roster.size()),
      job_ranks_(roster.global_ranks()),
      others_(all_ranks(roster.size())) {
  std::erase(others_, roster.rank());
  if (roster.has_links()) {
    const std::vector<Place> places = places_in_job(roster.topology());
    job_ = places[0].job;
    job_size_ = places[0].size;
    for (int64_t& rank : job_ranks_) rank = places[rank].rank;
  } else {
    job_ = "stock " + random_token();
  }
  job_rank_ = job_ranks_[roster.rank()];
  if (roster.size() < job_size_) of_group_ = " of the group of " + name_ranks(job_ranks_).str();
  // The thread may look at once.
  const auto lookout = Lookout::add(*this);
  const auto lock = lookout->lock();
  lookout_ = lookout;
}

std::string Inquiry::place_of_this_thread() {
  const auto lookout = Lookout::current();
  if (!lookout) return "";
  for (const auto lock = lookout->lock(); Subject* subject : lookout->subjects()) {
    const auto* group = dynamic_cast<Inquiry*>(subject);
    if (group != nullptr && group->forming_thread_ == number_of_this_thread() &&
        group->roster_.has_links() && !group->roster_.health().failure()) {
      return Writer().text(group->job_).number(group->job_size_).number(group->job_rank_).bytes();
    }
  }
  return "";
}

Json Inquiry::look(Clock::time_point now, Lookout::Warnings& warnings) {
  call_.is_open = message_.is_open = false;
  if (lookout_ && !roster_.health().failure()) {
    if (const auto wait = logbook_.call_wait()) pursue_call(*wait, now);
    if (const auto wait = logbook_.message_wait()) pursue_message(*wait, now);
    for (Case* wait : {&call_, &message_}) warn_if_due(*wait, now, warnings);
    // A host that waits much wants to know who does not, and that rank may be elsewhere.
    const int64_t rank = roster_.rank();
    if (permille_waiting_ <= 100 || roster_.leader_of(rank) != rank) {
      next_survey_ = now + survey_interval();
    } else if (now >= next_survey_) {
      next_survey_ = now + survey_interval();
      for (const int64_t peer : others_) {
        if (roster_.leader_of(peer) != rank) ask(peer, nullptr, now);
      }
    }
  }
  measure_waiting(now);
  return page_entry(now);
}

void Inquiry::open(Case& wait, Clock::time_point since) const {
  if (wait.since != since) {
    wait = Case();
    wait.since = since;
    wait.alarm = Alarm(warn_after_);
  }
  wait.is_open = true;
  wait.is_solved = wait.is_speaker = true;
  wait.earliest = job_rank_;
  wait.earliest_since = since;
}

void Inquiry::pursue_call(const Logbook::CallWait& wait, Clock::time_point now) {
  open(call_, wait.since);
  Hop hop{job_rank_, wait.call.describe(wait.number) + of_group_, wait.blocks};
  if (!roster_.has_links()) return conclude(call_, hop, {}, now);
  const GonePeers gone = roster_.health().gone();
  Ranks late;
  int64_t silent = 0;
  for (const int64_t peer : others_) {
    if (gone.contains(peer) || is_out_of_reach(peer, now)) continue;
    const Report* report = report_of(peer, call_);
    if (is_silent(peer, now)) {
      late.push_back(peer);
      ++silent;
    } else if (report == nullptr) {
      call_.is_solved = false;
    } else if (report->calls < wait.number) {
      late.push_back(peer);
    } else if (report->calls == wait.number && report->age.count() >= 0) {
      if (peer < roster_.rank()) call_.is_speaker = false;
      // Ranks that came at about the same time count as the speaker.
      if (const auto since = report->heard - report->age;
          since < call_.earliest_since - seconds(1)) {
        call_.earliest = job_ranks_[peer];
        call_.earliest_since = since;
      }
    }
  }
  if (call_.is_solved) {
    hop.cause = late.empty()                 ? Hop::kUnderWay
                : silent == 0                ? Hop::kNotCalled
                : silent == std::ssize(late) ? Hop::kSilent
                                             : Hop::kSilentOrLate;
  }
  conclude(call_, hop, call_.is_solved && !late.empty() ? late : wait.missing, now);
  ask_if_due(call_, others_, now);
}

void Inquiry::pursue_message(const MessageWait& wait, Clock::time_point now) {
  open(message_, wait.since);
  Hop hop{job_rank_, concat(wait.call.describe(), " with tag ", wait.tag, of_group_)};
  if (wait.peer == DDP_ANY_SOURCE && others_.size() != 1) {
    hop.cause = Hop::kAnySender;
    return conclude(message_, hop, others_, now);
  }
  const int64_t peer = wait.peer == DDP_ANY_SOURCE ? others_[0] : wait.peer;
  if (is_silent(peer, now)) {
    hop.cause = is_out_of_reach(peer, now) ? Hop::kUnknown : Hop::kSilent;
  } else if (const Report* report = report_of(peer, message_)) {
    hop.cause = wait.is_moving ? Hop::kUnderWay : wait.is_send ? Hop::kNotReceived : Hop::kNotSent;
    message_.is_speaker = report->first_follower == kNobody || report->first_follower >= job_rank_;
  } else {
    message_.is_solved = !roster_.has_links();
  }
  conclude(message_, hop, {peer}, now);
  ask_if_due(message_, {peer}, now);
}

// Of several ranks, follows one that leads to a deadlock, or else the first that waits too.
void Inquiry::conclude(Case& wait, Hop hop, const Ranks& awaited, Clock::time_point now) {
  hop.awaited = in_job(awaited);
  Trail trail(hop);
  wait.followed = kNobody;
  bool leads_on = false;
  for (const int64_t peer : hop.cause >= Hop::kSilentOrLate ? awaited : Ranks()) {
    const Report* report = report_of(peer, wait);
    if (report == nullptr || is_silent(peer, now)) continue;
    if (wait.followed == kNobody) wait.followed = peer;
    if (report->trail.empty()) continue;
    Trail longer(hop, report->trail);
    if (leads_on && (!trail.deadlock().empty() || longer.deadlock().empty())) continue;
    trail = std::move(longer);
    wait.followed = peer;
    leads_on = true;
  }
  if (trail != wait.trail) wait.trail_changed = now;
  wait.trail = std::move(trail);
}

Millis Inquiry::survey_interval() const { return seconds(1) + 4 * patience_with(roster_.size()); }

// In a large group the later ranks ask seldom, so that all questions together stay few.
void Inquiry::ask_if_due(Case& wait, const Ranks& peers, Clock::time_point now) {
  const Clock::duration age = now - wait.since;
  const int64_t count = std::ssize(peers);
  const auto pause =
      (std::clamp<Clock::duration>(age / 8, Millis(80), seconds(1)) + Millis(count)) *
      (1 + (count > 1 ? roster_.rank() * count / 256 : 0));
  if (age < 2 * pause || age < patience_with(count) || now < wait.next_questions) return;
  wait.next_questions = now + pause;
  for (const int64_t peer : peers) ask(peer, &wait, now);
}

void Inquiry::ask(int64_t peer, const Case* wait, Clock::time_point now) {
  if (!roster_.has_links()) return;
  Peer& known = peers_[peer];
  // Questions would pile up for a stopped rank, but one may have been lost while the group formed.
  if (known.unanswered_since && now - known.last_asked < seconds(5)) return;
  known.last_asked = now;
  if (!known.unanswered_since) known.unanswered_since = now;
  const bool is_followed = wait != nullptr && wait->followed == peer;
  Writer out;
  out.number(now.time_since_epoch().count()).number(is_followed ? (now - wait->since).count() : -1);
  roster_.relay(peer, Topic::kInquiry, out.number(is_followed && wait == &call_ ? 1 : 0).bytes());
}

void Inquiry::on_message(int64_t peer, const Message& message) {
  const auto lock = lookout_->lock();
  Reader in(message.body);
  message.topic == Topic::kInquiry ? answer(peer, in) : hear(peer, in);
}

void Inquiry::answer(int64_t peer, Reader& in) {
  const Clock::time_point now = Clock::now();
  Writer out;
  out.number(in.number());
  const Clock::duration their_age(in.number());
  if (their_age.count() >= 0) followers_[job_ranks_[peer]] = {now, now - their_age};
  const auto wait = logbook_.call_wait();
  out.number(wait ? wait->number : logbook_.calls());
  out.number(wait ? std::max(now - wait->since, Clock::duration()).count() : -1);
  out.number(their_age.count() >= 0 ? first_follower(now - their_age, now) : kNobody);
  int64_t calls = 0;
  int64_t bytes = 0;
  int64_t permille = 0;
  for (const Inquiry* group : groups_of_this_rank()) {
    calls += group->logbook_.calls() + group->logbook_.messages();
    bytes += group->logbook_.bytes();
    permille += group->permille_waiting_;
  }
  trail_of_this_rank().pack(out.number(calls).number(bytes).number(permille));
  if (in.number() != 0) ToldHistory(logbook_.history()).pack(out);
  roster_.relay(peer, Topic::kReport, out.bytes());
}

void Inquiry::hear(int64_t peer, Reader& in) {
  Report report{Clock::time_point(Clock::duration(in.number())),
                Clock::now(),
                in.number(),
                Clock::duration(in.number()),
                in.number(),
                in.number(),
                in.number(),
                in.number(),
                Trail(in)};
  Peer& known = peers_[peer];
  if (!in.at_end()) {
    report.history.emplace(in);
  } else if (known.report && known.report->calls == report.calls) {
    report.history = std::move(known.report->history);
  }
  known.report = std::move(report);
  known.unanswered_since.reset();
}

const Inquiry::Report* Inquiry::report_of(int64_t peer, const Case& wait) const {
  const auto known = peers_.find(peer);
  if (known == peers_.end()) return nullptr;
  const std::optional<Report>& report = known->second.report;
  return report && report->asked > wait.since ? &*report : nullptr;
}

bool Inquiry::is_silent(int64_t peer, Clock::time_point now) const {
  const auto known = peers_.find(peer);
  return known != peers_.end() &&
         now - known->second.unanswered_since.value_or(now) > Millis(400 + roster_.size());
}

// Whether a silent leader stands between us, so that the peer's own silence means nothing.
bool Inquiry::is_out_of_reach(int64_t peer, Clock::time_point now) const {
  const int64_t ours = roster_.leader_of(roster_.rank());
  const int64_t theirs = roster_.leader_of(peer);
  return ours != theirs && is_silent(peer, now) &&
         (is_silent(ours, now) || (theirs != peer && is_silent(theirs, now)));
}

std::vector<Inquiry*> Inquiry::groups_of_this_rank() const {
  std::vector<Inquiry*> groups;
  for (Subject* subject : lookout_->subjects()) {
    auto* group = dynamic_cast<Inquiry*>(subject);
    if (group != nullptr && group->job_rank_ == job_rank_ && group->job_ == job_) {
      groups.push_back(group);
    }
  }
  return groups;
}

// That of its oldest wait which blocks it, and which has not ended since the last look.
Trail Inquiry::trail_of_this_rank() const {
  const Case* oldest = nullptr;
  const auto consider = [&](const Case& wait, const auto& now_waiting) {
    if (wait.is_open && now_waiting && now_waiting->since == wait.since &&
        wait.trail.first().blocks && (oldest == nullptr || wait.since < oldest->since)) {
      oldest = &wait;
    }
  };
  for (const Inquiry* group : groups_of_this_rank()) {
    consider(group->message_, group->logbook_.message_wait());
  }
  // A thread that waits for a message is not waiting for a collective in the background.
  if (oldest != nullptr) return oldest->trail;
  for (const Inquiry* group : groups_of_this_rank()) {
    consider(group->call_, group->logbook_.call_wait());
  }
  return oldest != nullptr ? oldest->trail : Trail();
}

// Among those whose waits began before `since`, or little after, and so whose warnings are due too.
int64_t Inquiry::first_follower(Clock::time_point since, Clock::time_point now) const {
  int64_t first = kNobody;
  for (const Inquiry* group : groups_of_this_rank()) {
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

Ranks Inquiry::in_job(Ranks ranks) const {
  for (int64_t& rank : ranks) rank = job_ranks_[rank];
  return ranks;
}

}  // namespace ddpffi
