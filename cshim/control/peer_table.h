// One group's members on the mesh: their messages, how far each has come, and which have gone.
//
// The first rank of each host is its leader. A rank's neighbours are the ranks of its host and, for
// a leader, the other leaders. A rank always has links to its neighbours, and messages for all
// ranks are relayed through the leaders.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <set>
#include <unordered_map>

#include "control/call_log.h"
#include "control/configuration.h"
#include "control/health.h"
#include "control/observer.h"
#include "links/mesh.h"

namespace ddpffi {

class PeerTable final : private Mesh::User {
 public:
  struct Listener {
    // Runs on the thread that reads the links. Returns whether it took the message, which is
    // otherwise queued.
    std::function<bool(int64_t peer, const Message&)> on_message;
    // Runs on the mesh's thread several times a second, and after every departure or failure.
    std::function<void()> on_tick;
    // Runs on the thread that saw a departure or a failure. Must be quick.
    std::function<void()> on_trouble;
  };

  // While this lasts, `notify` runs at each tick, departure and failure. It must be quick.
  class TickListener {
   public:
    TickListener(PeerTable& table, std::function<void()> notify);
    TickListener(const TickListener&) = delete;
    TickListener& operator=(const TickListener&) = delete;
    ~TickListener();

   private:
    PeerTable& table_;
    std::list<std::function<void()>>::iterator place_;
  };

  // Called while the table is constructed, before any message can arrive.
  using ObserverFactory = GroupObservers (*)(PeerTable&);

  // `members` are ranks of the mesh, of which this one is members[rank]. `mesh` is null in a group
  // with stock ranks. A new table has taken one step: the start of the group's forming. Only a
  // successor has a `lineage` other than its own id.
  PeerTable(std::shared_ptr<Mesh> mesh, uint64_t id, uint64_t lineage, Ranks members, int64_t rank,
            ObserverFactory make_observers);
  ~PeerTable() { stop(); }

  // All ranks must make their subgroups in the same order. Returns null to those not in `members`.
  std::shared_ptr<PeerTable> make_subgroup(const Ranks& members);
  // Call this before voting on the group's successor. Only the first claim succeeds, and none does
  // after leave().
  bool claim_succession() { return !has_successor_.exchange(true); }
  bool has_successor() const { return has_successor_; }
  // The members of `next` must be this group's, and include this rank.
  std::shared_ptr<PeerTable> make_successor(const Configuration& next);
  // The id of the group's first predecessor on this mesh, or its own if it has none.
  uint64_t lineage() const { return lineage_; }
  const Configuration& configuration() const { return configuration_; }
  // The predecessor's ranks that are not in this group.
  const Ranks& lost_ranks() const { return lost_ranks_; }
  // Call these two before the group is given to the program.
  void set_configuration(Configuration configuration) { configuration_ = std::move(configuration); }
  void set_lost_ranks(Ranks ranks) { lost_ranks_ = std::move(ranks); }
  // The peers that have closed the group without a vote on its successor.
  std::set<int64_t> abstainers();

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(members_); }
  const Ranks& global_ranks() const { return members_; }
  // See PG_id.
  uint64_t unique_id() const;
  bool has_links() const { return mesh_ != nullptr; }
  Mesh& mesh() const { return *mesh_; }
  const Topology& topology() const { return mesh_->topology(); }
  const PeerInfo& info(int64_t rank) const { return topology().info(members_[rank]); }
  int64_t leader_of(int64_t rank) const { return leader_of_[rank]; }
  const Health& health() const { return health_; }
  CallLog& call_log() { return call_log_; }
  // What the observers add to the message of a timeout.
  Text explain_timeout(WaitKind kind, const Ranks& late) const;

  // Call this at most once. What the listener refers to must last until stop().
  void listen(Listener listener);
  void stop();

  // See Mesh. Here the peers are numbered as in this group.
  void reach(int64_t peer) { mesh_->reach(members_[peer]); }
  uint64_t send(int64_t peer, Topic topic, std::string_view body, int attachment = -1) {
    return mesh_->send(members_[peer], id_, topic, {body}, Mesh::kNow, attachment);
  }
  uint64_t send(int64_t peer, Topic topic, Mesh::Parts body, Mesh::Flush when) {
    return mesh_->send(members_[peer], id_, topic, body, when, -1);
  }
  bool poll_until(const std::function<bool()>& is_done);
  bool has_sent(int64_t peer, uint64_t mark) { return mesh_->has_sent(members_[peer], mark); }
  Ranks unlinked_neighbours();
  // Sends through the leaders, unless there is a link to the peer already.
  void relay(int64_t peer, Topic topic, std::string_view body) {
    forward(rank_, peer, topic, body);
  }

  bool has_message(int64_t peer, Topic topic);
  // has_message must be true.
  Message take_message(int64_t peer, Topic topic);
  // Sleeps until the next message, departure or tick, unless one has come since the call that last
  // updated `seen`. Start with 0.
  void await_change(uint64_t& seen, Millis longest);

  // A step is the start or the end of a collective. Throws if the group has failed, or if a peer
  // went before it had ended this call.
  void begin_call(const CallRecord& call, Ticks called) {
    call_log_.begin_call(call, called);
    count_step();
    if (health_.troubled()) require_everyone();
  }
  void end_call() {
    count_step();
    call_log_.end_call();
  }
  int64_t steps() const { return steps_.load(std::memory_order_relaxed); }
  // Tells those of `peers` that are linked to this rank that it is taking its next step. If that is
  // a call's end, they will not take its exit for a failure of the call. Returns each message's
  // mark for has_sent.
  std::map<int64_t, uint64_t> announce_next_step(const Ranks& peers);

  // Sends a progress query to one peer, or to all. Returns the number of the query.
  int64_t ask(std::optional<int64_t> peer = std::nullopt);
  // The peer's steps when it answered that query or a later one, if it has.
  std::optional<int64_t> answer_of(int64_t peer, int64_t query);
  // Queries all peers, and returns those that have taken fewer steps than this rank or do not
  // answer. Leaves out those that have gone, and those behind a silent leader.
  Ranks query_progress();
  // While this is set, answers say that this rank is doing long work, and will come back from it.
  void set_working(bool is_working) { is_working_ = is_working; }
  // Whether the peer said so when it answered that query or a later one.
  bool is_working(int64_t peer, int64_t query);
  // The peers that have neither gone nor answered that query, except those behind a silent leader.
  Ranks silent_since(int64_t query);
  // Whether messages to `peer` pass through a leader for which `is_silent` holds. If so, the peer's
  // own silence is no evidence against it.
  bool is_behind_silent_leader(int64_t peer, const std::function<bool(int64_t)>& is_silent) const;

  // Fails the group for good, and tells the peers why. Returns the group's first failure.
  Error fail(const Error& error, const std::optional<Error>& for_peers = std::nullopt);
  // Sends the failure to every peer over a direct link, since a stuck leader relays nothing.
  void repeat_failure();
  // Ends the group in good order, and tells the peers so.
  void leave();

 private:
  static constexpr int64_t kEveryone = -1;

  struct ProgressReply {
    auto fields() { return std::tie(query, steps, is_working); }

    int64_t query = 0;
    int64_t steps = 0;
    bool is_working = false;
  };

  void on_message(int64_t mesh_rank, Message message) override;
  void on_link_end(int64_t mesh_rank, const std::string& end_reason) override;
  void on_tick() override;
  void on_mesh_error(const Error& error) override { fail(error); }

  std::shared_ptr<PeerTable> make_part(uint64_t id, uint64_t lineage, const Ranks& members);
  void count_step() { steps_.store(steps() + 1, std::memory_order_relaxed); }
  void require_everyone() const;
  bool is_neighbour(int64_t peer) const;
  void forward(int64_t origin, int64_t target, Topic topic, std::string_view body);
  void deliver(int64_t peer, Message message, bool is_relayed);
  Error as_seen_here(const Error& error) const;
  void announce_departure(Departure how, const Error& cause, bool abstains = false);
  void announce_trouble();
  void note_change();
  void note_tick();

  const std::shared_ptr<Mesh> mesh_;
  const uint64_t id_;
  const uint64_t lineage_;
  const Ranks members_;
  const int64_t rank_;
  // Also makes the observers of subgroups and successors.
  const ObserverFactory make_observers_;
  std::unordered_map<int64_t, int64_t> rank_of_member_;
  Ranks leader_of_;
  Ranks neighbours_;
  uint64_t subgroup_count_ = 0;
  std::atomic<bool> has_successor_{false};
  Configuration configuration_;
  Ranks lost_ranks_;

  Health health_;
  std::atomic<int64_t> steps_{1};
  std::atomic<int64_t> queries_{0};
  std::atomic<bool> is_working_{false};
  Listener listener_;
  std::atomic<bool> listening_{false};

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t changes_ = 1;
  std::list<std::function<void()>> tick_listeners_;
  std::map<std::pair<int64_t, Topic>, std::deque<Message>> queues_;
  std::map<int64_t, ProgressReply> answers_;
  std::set<int64_t> abstainers_;

  CallLog call_log_;
  // Declared last and so destroyed first, because observers read the rest from other threads.
  GroupObservers observers_;
};

}  // namespace ddpffi
