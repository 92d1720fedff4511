// Runs the consensus on a group's successor over the links, with the clock and the witnesses.
#pragma once

#include "elastic/consensus.h"
#include "elastic/witnesses.h"

namespace ddpffi {

class Succession {
 public:
  // For a member. The caller must have claimed the succession of `parent`. `grown` is null, or the
  // table of a formed group with newcomers. `timeout` is how long a member may stay silent.
  Succession(std::shared_ptr<PeerTable> parent, std::shared_ptr<PeerTable> grown, Millis timeout);
  // For a newcomer in `grown`, whose first `member_count` ranks are the members.
  Succession(std::shared_ptr<PeerTable> grown, int64_t member_count, Millis timeout);
  Succession(const Succession&) = delete;
  Succession& operator=(const Succession&) = delete;

  // Returns `grown`, or a new table on which all its ranks are about to form a group. Call it again
  // if that fails. Throws if this rank cannot go on.
  std::shared_ptr<PeerTable> agree();
  // Tells the others that this rank gives up, so that they count it as exited.
  void withdraw();
  // The numbers of these members in the first group that this object knew, if they were in it.
  Ranks first_ranks_of(const std::vector<MemberId>& ids) const;

 private:
  void take_inputs();
  void receive_on(PeerTable& table);
  void follow_links();
  void ask_who_is_working();
  void carry_out(const Consensus::Output& output);
  void move_to(const Configuration& next);
  void report_ends(const Configuration& next) const;
  Error no_quorum_error() const;

  // The first group, the group of the current configuration, and the one on offer. A newcomer has
  // only `grown_` at first.
  std::shared_ptr<PeerTable> parent_;
  std::shared_ptr<PeerTable> current_;
  std::shared_ptr<PeerTable> grown_;
  const std::shared_ptr<PeerTable> first_ = parent_ ? parent_ : grown_;
  const Consensus::Timing timing_;
  Consensus consensus_;
  Witnesses witnesses_;
  // The link failures that the consensus has been told of, by rank in the current mesh.
  std::map<int64_t, int64_t> failures_;
  std::map<int64_t, Clock::time_point> next_relink_;
  std::set<MemberId> known_exits_;
  // The last progress query on the parent.
  int64_t query_ = 0;
  Clock::time_point next_query_ = Clock::now() + timing_.heartbeat;
};

}  // namespace ddpffi
