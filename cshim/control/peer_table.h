// One group's members on the mesh: their messages, how far each has come, and which have gone.
//
// A rank's neighbours are the ranks of its host and, if it is the host's first and so its leader,
// the other leaders. It always has links to those, and news for everyone goes through them.
#pragma once

#include <condition_variable>
#include <deque>
#include <unordered_map>

#include "control/fault_report.h"
#include "control/health.h"
#include "control/logbook.h"
#include "control/mesh.h"

namespace ddpffi {

class Inquiry;

class Roster final : private Mesh::User {
 public:
  struct Listener {
    // These two run on the mesh's thread. Returns whether it took the message.
    std::function<bool(int64_t peer, const Message&)> on_message;
    // Several times a second, and after every departure or failure.
    std::function<void()> on_tick;
    // On the thread that saw a departure or a failure. Must be quick.
    std::function<void()> on_trouble;
  };

  // `members` are ranks of the mesh, of which this one is members[rank]. Beside stock ranks there
  // is no mesh. It starts inside a step, which is the group's forming.
  Roster(std::shared_ptr<Mesh> mesh, uint64_t id, Ranks members, int64_t rank);
  Roster(const Roster&) = delete;
  Roster& operator=(const Roster&) = delete;
  ~Roster();

  // Every member calls, in the same order, and gets null unless it is one of `members`.
  std::shared_ptr<Roster> make_subgroup(const Ranks& members);
  // For shrinking. Only the first claim succeeds, since a rank must be in one successor at most.
  bool claim_succession() { return !has_successor_.exchange(true); }
  // `members` ascend, and include this rank. Those who give the same `key` hear each other.
  std::shared_ptr<Roster> make_successor(uint64_t key, const Ranks& members);
  // Tells the launcher what a shrink made of these.
  void tell_fate(Fate fate, const Ranks& ranks);
  // The predecessor's ranks that are not in this group.
  const Ranks& lost_ranks() const { return lost_ranks_; }

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(members_); }
  const Ranks& global_ranks() const { return members_; }
  // See PG_id.
  uint64_t unique_id() const;
  bool has_links() const { return mesh_ != nullptr; }
  const Topology& topology() const { return mesh_->topology(); }
  int64_t leader_of(int64_t rank) const { return leader_of_[rank]; }
  const Health& health() const { return health_; }
  Logbook& logbook() { return logbook_; }
  Inquiry& inquiry() { return *inquiry_; }

  // At most once. What the listener refers to must last until stop().
  void listen(Listener listener);
  void stop();

  // These work as the mesh's do.
  void reach(int64_t peer) { mesh_->reach(members_[peer]); }
  uint64_t send(int64_t peer, Topic topic, std::string_view body, int attachment = -1) {
    return mesh_->send(members_[peer], id_, topic, body, attachment);
  }
  bool has_sent(int64_t peer, uint64_t mark) { return mesh_->has_sent(members_[peer], mark); }
  bool has_link_ended(int64_t peer) { return mesh_->has_link_ended(members_[peer]); }
  void keep_port() { mesh_->keep_port(); }
  Ranks unlinked_neighbours();
  // Sends through the leaders, unless there is a link to the peer already.
  void relay(int64_t peer, Topic topic, std::string_view body);

  bool has_message(int64_t peer, Topic topic);
  // There must be one.
  Message take_message(int64_t peer, Topic topic);
  // Sleeps until something has happened since `seen`, which it then updates.
  void await_change(uint64_t& seen, Millis longest);

  // A step is the start or the end of a collective. Throws if a peer that it needs has gone.
  void begin_call(const CallRecord& call) {
    logbook_.begin_call(call);
    count_step();
    if (health_.troubled()) require_everyone();
  }
  void end_call() {
    count_step();
    logbook_.end_call();
  }
  int64_t steps() const { return steps_.load(std::memory_order_relaxed); }
  // Tells those of `peers` who would see this rank exit that it owes this call nothing more.
  // Returns the marks of those messages.
  std::map<int64_t, uint64_t> announce_end_of_call(const Ranks& peers);

  // Asks one peer, or all, for its steps. Returns the question's number.
  int64_t ask(std::optional<int64_t> peer = std::nullopt);
  // The peer's steps when it answered that question or a later one.
  std::optional<int64_t> answer_of(int64_t peer, int64_t question);
  // The peers that have taken fewer steps than we have, or that do not answer. Those that have gone
  // are left out, as are those that only a silent leader could have asked.
  Ranks roll_call();

  // Fails the group for good, and tells the peers why. Returns the group's first failure.
  Error fail(const Error& error, const std::optional<Error>& for_peers = std::nullopt);
  // Tells every peer of the failure at first hand, since a leader that is stuck passes nothing on.
  void repeat_failure();
  // Ends the group in good order, and tells the peers so.
  void leave();

 private:
  static constexpr int64_t kEveryone = -1;

  struct Answer {
    int64_t question = 0;
    int64_t steps = 0;
  };

  void on_message(int64_t mesh_rank, Message message) override;
  void on_link_end(int64_t mesh_rank, const std::string& fate) override;
  void on_tick() override;
  void on_mesh_error(const Error& error) override { fail(error); }

  std::shared_ptr<Roster> make_part(uint64_t id, const Ranks& members);
  void count_step() { steps_.store(steps() + 1, std::memory_order_relaxed); }
  void require_everyone() const;
  bool is_neighbour(int64_t peer) const;
  Ranks linked_peers();
  void pass_on(int64_t origin, int64_t target, Topic topic, std::string_view body);
  void deliver(int64_t peer, Message message, bool is_second_hand);
  Error as_seen_here(const Error& error) const;
  Ranks launched_ranks(const Ranks& ranks) const;
  void say_farewell(Departure how, const Error& cause);
  void record_departure(int64_t peer, const GonePeer& departure);
  void announce_trouble();
  void note_change();

  const std::shared_ptr<Mesh> mesh_;
  const uint64_t id_;
  const Ranks members_;
  const int64_t rank_;
  std::unordered_map<int64_t, int64_t> rank_of_member_;
  Ranks leader_of_;
  Ranks neighbours_;
  uint64_t subgroup_count_ = 0;
  std::atomic<bool> has_successor_{false};
  Ranks lost_ranks_;

  Health health_;
  std::atomic<int64_t> steps_{1};
  std::atomic<int64_t> questions_{0};
  Listener listener_;
  std::atomic<bool> listening_{false};

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t changes_ = 1;
  std::map<std::pair<int64_t, Topic>, std::deque<Message>> queues_;
  std::map<int64_t, Answer> answers_;

  Logbook logbook_;
  // Last, since another thread looks at the rest through it.
  std::unique_ptr<Inquiry> inquiry_;
};

}  // namespace ddpffi
