// Ranks of a group that exchange control messages: all of them, a host's, the hosts' leaders, or a
// pair. The teams of one group share its peer table, and so its links and its health.
#pragma once

#include "base/wire.h"
#include "control/wait_context.h"

namespace ddpffi {

class Team : public RankSet {
 public:
  // Folds the value of some later ranks into that of some earlier ones.
  using Merge = std::function<void(std::string& earlier, std::string_view later)>;

  // The whole group.
  explicit Team(const std::shared_ptr<PeerTable>& peer_table);
  // These ranks of this team, which must include this one. Nothing is sent.
  Team part(const Ranks& ranks) const { return {peer_table_, in_group(ranks)}; }

  // The ranks of each host, of which the first is its leader.
  const std::vector<Ranks>& hosts() const { return hosts_; }
  int64_t host_of(int64_t rank) const { return host_of_[rank]; }
  const Ranks& leaders() const { return leaders_; }
  const Ranks& own_host() const { return hosts_[host_of(rank_)]; }
  // All ranks: first those of the first host, then those of the second, and so on.
  const Ranks& host_order() const { return host_order_; }

  // Returns once the message has left this process.
  void send(int64_t peer, Topic topic, std::string_view body, WaitContext& waiter,
            int attachment = -1) const;
  // Waits for the next message on `topic` from each of `peers`.
  std::vector<Message> receive(const Ranks& peers, Topic topic, WaitContext& waiter,
                               WaitContext::Need need = WaitContext::kMissing) const;
  // Waits for the next message on `topic` from anyone.
  Message receive_any(Topic topic, WaitContext& waiter) const;

  // Every rank must call this, and gets all values merged in host order: first on each host, and
  // then among the leaders in log(hosts) rounds. `merge` must be associative.
  std::string combine(std::string mine, const Merge& merge, WaitContext& waiter) const;
  // Every rank must call this, and gets all texts by rank.
  std::vector<std::string> all_gather(const std::string& mine, WaitContext& waiter) const;
  // The same for a message, as base/wire.h defines it.
  template <class T>
  std::vector<T> exchange(const T& mine, WaitContext& waiter) const {
    std::vector<T> all;
    for (const std::string& bytes : all_gather(encode(mine), waiter))
      all.push_back(decode<T>(bytes));
    return all;
  }

 private:
  Team(std::shared_ptr<PeerTable> peer_table, Ranks members);
  void combine_among(const Ranks& ranks, std::string& value, const Merge& merge,
                     WaitContext& waiter) const;

  std::vector<Ranks> hosts_;
  Ranks leaders_;
  Ranks host_of_;
  Ranks host_order_;
};

}  // namespace ddpffi
