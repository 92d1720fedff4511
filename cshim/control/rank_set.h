// An ordered set of a group's ranks that includes this rank, numbered from 0.
#pragma once

#include <algorithm>
#include <numeric>

#include "control/peer_table.h"

namespace ddpffi {

// 0 to size - 1.
inline Ranks all_ranks(int64_t size) {
  Ranks ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

class RankSet {
 public:
  // `members` are numbered as in the group.
  RankSet(std::shared_ptr<PeerTable> peer_table, Ranks members)
      : peer_table_(std::move(peer_table)), members_(std::move(members)) {
    std::erase(others_, rank_);
  }

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(members_); }
  const Ranks& others() const { return others_; }

  PeerTable& peer_table() const { return *peer_table_; }
  const std::shared_ptr<PeerTable>& shared_peer_table() const { return peer_table_; }
  const Health& health() const { return peer_table_->health(); }
  // These translate this set's numbers into the group's, and into the whole job's.
  int64_t in_group(int64_t rank) const { return members_[rank]; }
  Ranks in_group(Ranks ranks) const { return renumber(std::move(ranks), members_); }
  Ranks global_ranks() const { return renumber(members_, peer_table_->global_ranks()); }

 protected:
  std::shared_ptr<PeerTable> peer_table_;
  Ranks members_;
  int64_t rank_ = std::ranges::find(members_, peer_table_->rank()) - members_.begin();
  Ranks others_ = all_ranks(size());
};

}  // namespace ddpffi
