// The members of a group agree on its successor. This is a state machine with no I/O and no clock.
//
// Each epoch is one instance of Paxos, whose value is the next configuration. A member's message is
// its whole status, so messages may be lost, late or repeated.
//
// A quorum is more than half of the members that are not known to have exited. A member counts as
// exited only together with its last vote, which comes from itself or from a witness. That keeps
// Paxos safe: if two quorums have no member in common, then one of them contains a member that the
// other counted as exited, and so the other has seen that member's vote.
//
// A newcomer is a learner. It has no vote until a configuration that includes it has been chosen.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>

#include "control/configuration.h"

namespace ddpffi {

class Consensus {
 public:
  using Time = std::chrono::milliseconds;
  using Members = std::vector<MemberId>;

  struct Ballot {
    auto fields() { return std::tie(round, leader); }
    auto operator<=>(const Ballot&) const = default;

    // 0 means none.
    int64_t round = 0;
    MemberId leader = 0;
  };
  struct Vote {
    auto fields() { return std::tie(promised, accepted, proposal); }

    Ballot promised;
    Ballot accepted;
    Configuration proposal;
  };
  // What a member's witnesses know of it.
  struct Record {
    auto fields() { return std::tie(configuration, vote); }

    Configuration configuration;
    // On the successor of that configuration.
    Vote vote;
  };
  struct Status {
    auto fields() {
      return std::tie(record, wants_change, sequence, is_settled, unreachable, offered_mesh,
                      exited);
    }

    Record record;
    // If this is false, the sender is ready to form the group of its configuration.
    bool wants_change = false;
    int64_t sequence = 0;
    // The sender waits for nobody: each other member has answered, exited or is `unreachable`.
    bool is_settled = false;
    Members unreachable;
    // The mesh of the grown configuration that the sender can move to, or 0.
    uint64_t offered_mesh = 0;
    std::map<MemberId, Vote> exited;
  };

  struct Timing {
    // How long a member may be silent, and how long if it is under suspicion.
    Time timeout;
    Time grace;
    // How often the status is repeated.
    Time heartbeat;
    // How long to hope for a witness or a new link, once there is no quorum.
    Time quorum_wait;
  };
  enum class State : uint8_t {
    kRunning,
    // All members of configuration() are ready to form its group.
    kAgreed,
    kLeftOut,
    kNoQuorum
  };
  // What the caller must do, in this order, before it acts on state() or configuration().
  struct Output {
    // Whether to give status().record to this member's witnesses.
    bool must_record = false;
    // Who is to be sent status().
    std::set<MemberId> recipients;
  };

  // `self` is a learner if it is not in `configuration`.
  Consensus(MemberId self, Configuration configuration, Timing timing);

  // A member calls one of these two first. It calls request_change() again if the agreed group
  // cannot be formed. `grown` is chosen only if all members offer it.
  void request_change();
  void offer_growth(const Configuration& grown);

  void receive(MemberId peer, const Status& status);
  // `peer` has exited, and `last` is its last record. One that made none has an empty record.
  void receive_testimony(MemberId peer, const Record& last);
  // Gives the peer only the grace period to be heard from.
  void suspect(MemberId peer);
  // The peer is doing long work, after which it will take part. Its silence starts again now.
  void note_working(MemberId peer);
  // A link to the peer has ended, or could not be made. This is no evidence of an exit.
  void note_link_failure(MemberId peer);

  // Call this after any input, and at least once in each heartbeat.
  Output advance(Time elapsed);
  // Ends this member's part for good, so that the others count it as exited.
  Output withdraw();

  State state() const { return state_; }
  const Status& status() const { return mine_; }
  const Configuration& configuration() const { return mine_.record.configuration; }
  bool is_member(MemberId id) const { return id == self_ ? is_voter_ : peers_.contains(id); }
  // Whether it is a member that has neither exited nor taken part in the change.
  bool is_awaited(MemberId id) const {
    return peers_.contains(id) && !has_exited(id) && !is_present(peers_.at(id));
  }
  // The members that may be running, but that this one could not go on with.
  Members unaccounted() const;

 private:
  struct Peer {
    // Its newest status in this epoch.
    std::optional<Status> status;
    Time last_heard{};
    // These two are cleared when it is heard from.
    std::optional<Time> suspected_since;
    int link_failures = 0;
  };

  Vote& vote() { return mine_.record.vote; }
  bool has_exited(MemberId id) const { return mine_.exited.contains(id); }
  bool is_unreachable(const Peer& peer) const;
  bool may_still_answer(const Peer& peer) const;
  bool is_present(const Peer& peer) const;
  bool is_quorum(size_t count) const;
  template <class Test>
  bool has_quorum_of(const Test& test) const;

  void adopt(const Configuration& next);
  void note_exit(MemberId id, const Vote& last);
  void promise(Ballot ballot);
  void consider(const Vote& theirs);
  void await_readiness();
  void update_view();
  bool awaits_views() const;
  Members largest_connected_set() const;
  std::optional<Configuration> plan_successor() const;
  void seek_successor();
  void start_ballot_if_due(const Configuration& plan);
  void propose(const std::optional<Configuration>& plan);
  void tell_everyone() { tells_everyone_ = true; }
  Output take_output();

  const MemberId self_;
  const Timing timing_;
  State state_ = State::kRunning;
  bool is_voter_ = false;
  Status mine_;
  // The other members, including those that have exited.
  std::map<MemberId, Peer> peers_;
  Configuration grown_;

  Time now_{};
  Time last_told_everyone_{};
  // Since when there has been a plan but no new ballot, and since when no hope of a quorum.
  std::optional<Time> stalled_since_;
  std::optional<Time> hopeless_since_;
  // Since when a member that is present has been unreachable for another.
  std::optional<Time> disputed_since_;
  Output output_;
  bool tells_everyone_ = false;
};

}  // namespace ddpffi
