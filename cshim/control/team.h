// An ordered set of a group's ranks: all of them, a host's, the hosts' leaders, or a pair. Teams of
// one group share its roster, and so its links and its health.
#pragma once

#include "control/roster.h"
#include "control/watch.h"

namespace ddpffi {

class Team {
 public:
  // Folds the value of some later ranks into that of some earlier ones.
  using Merge = std::function<void(std::string& earlier, std::string_view later)>;

  // The whole group.
  explicit Team(const std::shared_ptr<Roster>& roster);
  // These ranks of this team, which must include this one. Nothing is sent.
  Team part(const Ranks& ranks) const { return {roster_, in_group(ranks)}; }

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(members_); }
  const Ranks& others() const { return others_; }
  // The ranks of each host, of which the first is its leader.
  const std::vector<Ranks>& hosts() const { return hosts_; }
  int64_t host_of(int64_t rank) const { return host_of_[rank]; }
  const Ranks& own_host() const { return hosts_[host_of(rank_)]; }
  // Host after host.
  const Ranks& host_order() const { return host_order_; }

  Roster& roster() const { return *roster_; }
  const Health& health() const { return roster_->health(); }
  int64_t in_group(int64_t rank) const { return members_[rank]; }
  Ranks in_group(Ranks ranks) const;
  // Their numbers in the whole job.
  Ranks global_ranks() const;

  // Returns once the message has left this process.
  void send(int64_t peer, Topic topic, std::string_view body, Watch& watch,
            int attachment = -1) const;
  void await_sent(int64_t peer, uint64_t mark, Watch& watch) const;
  // Waits for the next message on `topic` from each of `peers`.
  std::vector<Message> receive(const Ranks& peers, Topic topic, Watch& watch,
                               Watch::Need need = Watch::kMissing) const;
  // Waits for the next message on `topic` from anyone.
  Message receive_any(Topic topic, Watch& watch) const;
  // Waits, under the watch, until `missing` gives no ranks.
  void await(Watch& watch, Watch::Need need, const std::function<Ranks()>& missing) const;

  // Every rank calls, and gets all values merged in host order: first on each host, and then among
  // the leaders in log(hosts) rounds. `merge` must be associative.
  std::string combine(std::string mine, const Merge& merge, Watch& watch) const;
  // Every rank calls, and gets all texts by rank.
  std::vector<std::string> all_gather(const std::string& mine, Watch& watch) const;

 private:
  Team(std::shared_ptr<Roster> roster, Ranks members);
  void combine_among_leaders(std::string& value, const Merge& merge, Watch& watch) const;

  std::shared_ptr<Roster> roster_;
  Ranks members_;
  int64_t rank_ = 0;
  Ranks others_;
  std::vector<Ranks> hosts_;
  Ranks host_of_;
  Ranks host_order_;
};

// 0 to size - 1.
Ranks all_ranks(int64_t size);

}  // namespace ddpffi
