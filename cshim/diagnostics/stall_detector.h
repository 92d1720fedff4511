// Finds out who holds up one rank's waits in one group, for warnings, timeouts and the status page.
//
// A rank that has waited a while asks its peers how far they have come. Each replies with the wait
// chain of its own wait, in whichever group that is. So a chain grows by one edge with each round
// of queries, and no rank asks beyond its group. The monitor's thread asks and the mesh's thread
// replies, so the waiting thread does no work for this.
#pragma once

#include <deque>
#include <map>

#include "control/histories.h"
#include "control/peer_table.h"
#include "diagnostics/wait_chain.h"
#include "monitor/monitor.h"

namespace ddpffi {

class StallDetector final : public GroupObserver, public Monitor::Subject {
 public:
  explicit StallDetector(PeerTable& peer_table);
  StallDetector(const StallDetector&) = delete;
  StallDetector& operator=(const StallDetector&) = delete;
  ~StallDetector() override { monitor_->remove(*this); }

  // The place of this thread's oldest working group, for its PeerInfo in a new group. Groups that
  // share no links, such as the torch backend's, count as one job if the same threads form them.
  static std::optional<JobPlace> place_of_this_thread();

  void on_stop() override { monitor_->remove(*this); }
  void on_message(int64_t peer, const Message& message) override;
  Text explain_timeout(WaitKind kind, const Ranks& late) override;

 private:
  static constexpr int64_t kNobody = -1;

  struct Query {
    auto fields() { return std::tie(asked, followers_age, wants_history, timeline_length); }

    // By the asker's clock. The reply repeats it.
    Clock::time_point asked;
    // How long the asker has waited. Set only if its wait chain goes on through the receiver.
    std::optional<Clock::duration> followers_age{};
    bool wants_history = false;
    // How many calls of each group the reply's timeline is to have. 0 asks for none.
    int64_t timeline_length = 0;
  };
  struct Reply {
    auto fields() {
      return std::tie(asked, calls, age, first_follower, calls_in_all, bytes_in_all,
                      permille_waiting, permille_held_up, chain, history, timeline);
    }

    Clock::time_point asked;
    // The collectives that the peer has begun, and how long it has waited in the last, if at all.
    int64_t calls = 0;
    std::optional<Clock::duration> age{};
    // The lowest job rank among those that have waited for the peer about as long as the asker.
    int64_t first_follower = kNobody;
    // Sums over all the peer's groups in this job.
    int64_t calls_in_all = 0;
    int64_t bytes_in_all = 0;
    int64_t permille_waiting = 0;
    int64_t permille_held_up = 0;
    WaitChain chain{};
    std::optional<History> history{};
    // What timeline_of_this_rank() gives, if it was asked for.
    std::string timeline{};
  };
  struct Report : Reply {
    Clock::time_point heard;
  };
  struct Peer {
    std::optional<Report> report;
    std::optional<Clock::time_point> unanswered_since;
    Clock::time_point last_asked;
  };
  // A rank whose wait chain goes on through this one.
  struct Follower {
    Clock::time_point heard;
    Clock::time_point since;
  };
  // One wait, and what has been found out about it.
  struct Stall {
    bool is_active = false;
    Clock::time_point since;
    Clock::time_point next_queries;
    WarningSchedule schedule{kForever};
    // Whether every peer has replied, or has had the time to.
    bool is_explained = false;
    WaitChain chain;
    Clock::time_point chain_changed;
    // The peer through which the chain goes on.
    int64_t followed = kNobody;
    // Of the ranks that wait in this call: the job rank that came first, when it came, and whether
    // this rank is the one that warns for all.
    int64_t earliest = 0;
    Clock::time_point earliest_since;
    bool is_reporter = true;
  };
  // A rank's recent calls as JSON, with times that count from `taken` by this rank's clock.
  struct Timeline {
    Clock::time_point taken;
    std::string groups;
  };
  struct Sample {
    Clock::time_point when;
    Clock::duration waited;
  };

  // All private methods need the monitor's lock.
  Json inspect(Clock::time_point now, Monitor::Warnings& warnings) override;
  void activate(Stall& wait, Clock::time_point since) const;
  void trace_call(const CallLog::CallWait& wait, Clock::time_point now);
  void trace_message(const MessageWait& wait, Clock::time_point now);
  void build_chain(Stall& wait, WaitEdge edge, const Ranks& awaited, Clock::time_point now);
  void ask_if_due(Stall& wait, const Ranks& peers, Clock::time_point now);
  void ask(int64_t peer, const Stall* wait, Clock::time_point now);
  void answer(int64_t peer, const Query& query);
  const Report* report_of(int64_t peer, const Stall& wait) const;
  bool is_silent(int64_t peer, Clock::time_point now) const;
  bool is_out_of_reach(int64_t peer, Clock::time_point now) const;
  std::vector<StallDetector*> groups_of_this_rank() const;
  WaitChain chain_of_this_rank() const;
  int64_t first_follower(Clock::time_point since, Clock::time_point now) const;

  void warn_if_due(Stall& wait, Clock::time_point now, Monitor::Warnings& warnings);

  // These make the group's entry on the status page, and are in status_entry.cpp.
  void measure_waiting(Clock::time_point now);
  void measure_pause(Clock::time_point now);
  void collect_timelines(Clock::time_point now);
  Timeline timeline_of_this_rank(int64_t length) const;
  Json describe_stall(const Stall& wait) const;
  Json describe_far_peers(Clock::time_point now) const;
  Json describe_timelines() const;
  Json page_entry(Clock::time_point now) const;

  PeerTable& peer_table_;
  CallLog& call_log_ = peer_table_.call_log();
  const Millis warn_after_ = warn_after();
  // The number of the thread that formed the group. Unlike a thread id, it is never reused.
  const uint64_t forming_thread_;
  const Millis survey_interval_;
  std::string job_;
  int64_t job_size_ = 0;
  Ranks job_ranks_;
  int64_t job_rank_ = 0;
  Ranks others_;
  // " of the group of rank 1 and rank 2", unless the group is the whole job.
  std::string of_group_;
  std::shared_ptr<Monitor> monitor_;

  std::map<int64_t, Peer> peers_;
  // Keyed by job rank.
  std::map<int64_t, Follower> followers_;
  Stall call_;
  Stall message_;
  std::deque<Sample> samples_;
  int64_t permille_waiting_ = 0;
  int64_t permille_held_up_ = 0;
  Clock::time_point next_survey_;
  // The calls and messages that were last counted, and when the group was last seen in use.
  int64_t calls_seen_ = 0;
  Clock::time_point last_used_ = Clock::now();
  Clock::duration longest_pause_{};
  // Keyed by rank in the group. Empty unless a reader wants them.
  std::map<int64_t, Timeline> timelines_;
};

}  // namespace ddpffi
