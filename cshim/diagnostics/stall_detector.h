// Finds out who holds up one rank's waits in one group, for warnings, timeouts and the status page.
//
// A rank that has waited a while asks its peers how far they have come, and each answers with the
// trail of its own wait, in whichever group that is. So a trail grows by one hop with each round of
// questions, and no rank asks beyond its group. The lookout's thread asks and the mesh's answers,
// which leaves the waiting thread undisturbed.
#pragma once

#include <deque>
#include <map>

#include "base/lookout.h"
#include "control/histories.h"
#include "control/roster.h"
#include "control/trail.h"

namespace ddpffi {

class Inquiry final : public Lookout::Subject {
 public:
  explicit Inquiry(Roster& roster);
  Inquiry(const Inquiry&) = delete;
  Inquiry& operator=(const Inquiry&) = delete;
  ~Inquiry() override { stop(); }

  // For a rank's card. Groups that share no links are of one job if the same threads form them, as
  // the torch backend's are.
  static std::string place_of_this_thread();

  void stop() { lookout_->remove(*this); }
  void on_message(int64_t peer, const Message& message);

  // What to add to "timed out waiting for <late>", from what has been found out by now.
  Text explain_call(const Ranks& late) { return explain(call_, late); }
  Text explain_message(const Ranks& late) { return explain(message_, late); }

 private:
  static constexpr int64_t kNobody = -1;

  struct Report {
    // By our clock: when we asked, and when the answer came.
    Clock::time_point asked;
    Clock::time_point heard;
    int64_t calls = 0;
    // How long it has waited in the last of those, or less than 0.
    Clock::duration age{-1};
    // The lowest rank of those that have waited for it about as long as we have, in the job.
    int64_t first_follower = kNobody;
    int64_t calls_in_all = 0;
    int64_t bytes_in_all = 0;
    int64_t permille_waiting = 0;
    Trail trail{};
    // Only if it is behind us and the one that we follow.
    std::optional<ToldHistory> history{};
  };
  struct Peer {
    std::optional<Report> report;
    std::optional<Clock::time_point> unanswered_since;
    Clock::time_point last_asked;
  };
  // A rank whose trail goes on through this one.
  struct Follower {
    Clock::time_point heard;
    Clock::time_point since;
  };
  // One wait, and what has been found out about it.
  struct Case {
    bool is_open = false;
    Clock::time_point since;
    Clock::time_point next_questions;
    Alarm alarm{kForever};
    // Whether all have answered, or have had the time to.
    bool is_solved = false;
    Trail trail;
    Clock::time_point trail_changed;
    int64_t followed = kNobody;
    // Of all who wait in it: the one that came first, when, and whether we speak for them.
    int64_t earliest = 0;
    Clock::time_point earliest_since;
    bool is_speaker = true;
  };
  struct Sample {
    Clock::time_point when;
    Clock::duration waited;
  };

  // inquiry.cpp. All of these need the lookout's lock.
  Json look(Clock::time_point now, Lookout::Warnings& warnings) override;
  void open(Case& wait, Clock::time_point since) const;
  void pursue_call(const Logbook::CallWait& wait, Clock::time_point now);
  void pursue_message(const MessageWait& wait, Clock::time_point now);
  void conclude(Case& wait, Hop hop, const Ranks& awaited, Clock::time_point now);
  Millis survey_interval() const;
  void ask_if_due(Case& wait, const Ranks& peers, Clock::time_point now);
  void ask(int64_t peer, const Case* wait, Clock::time_point now);
  void answer(int64_t peer, Reader& in);
  void hear(int64_t peer, Reader& in);
  const Report* report_of(int64_t peer, const Case& wait) const;
  bool is_silent(int64_t peer, Clock::time_point now) const;
  bool is_out_of_reach(int64_t peer, Clock::time_point now) const;
  std::vector<Inquiry*> groups_of_this_rank() const;
  Trail trail_of_this_rank() const;
  int64_t first_follower(Clock::time_point since, Clock::time_point now) const;
  Ranks in_job(Ranks ranks) const;

  // inquiry_telling.cpp
  Text explain(const Case& wait, const Ranks& late);
  void warn_if_due(Case& wait, Clock::time_point now, Lookout::Warnings& warnings);
  void measure_waiting(Clock::time_point now);
  Json describe_case(const Case& wait) const;
  Json describe_far_peers(Clock::time_point now) const;
  Json page_entry(Clock::time_point now) const;

  Roster& roster_;
  Logbook& logbook_ = roster_.logbook();
  const Millis warn_after_ = warn_after();
  // Unlike a thread's id, it is never used again.
  const uint64_t forming_thread_;
  std::string job_;
  int64_t job_size_ = 0;
  Ranks job_ranks_;
  int64_t job_rank_ = 0;
  Ranks others_;
  // " of the group of rank 1 and rank 2", unless the group is the whole job.
  std::string of_group_;
  std::shared_ptr<Lookout> lookout_;

  std::map<int64_t, Peer> peers_;
  // By their numbers in the job.
  std::map<int64_t, Follower> followers_;
  Case call_;
  Case message_;
  std::deque<Sample> samples_;
  int64_t permille_waiting_ = 0;
  Clock::time_point next_survey_;
};

}  // namespace ddpffi
