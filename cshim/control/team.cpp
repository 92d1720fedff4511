#include "control/team.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/wire.h"

namespace ddpffi {

Ranks all_ranks(int64_t size) {
  Ranks ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

Team::Team(const std::shared_ptr<Roster>& roster) : Team(roster, all_ranks(roster->size())) {}

Team::Team(std::shared_ptr<Roster> roster, Ranks members)
    : roster_(std::move(roster)), members_(std::move(members)) {
  std::map<int64_t, int64_t> host_led_by;
  for (int64_t rank = 0; rank < size(); ++rank) {
    if (members_[rank] == roster_->rank()) {
      rank_ = rank;
    } else {
      others_.push_back(rank);
    }
    const auto [host, is_new] =
        host_led_by.try_emplace(roster_->leader_of(members_[rank]), std::ssize(hosts_));
    (is_new ? hosts_.emplace_back() : hosts_[host->second]).push_back(rank);
    host_of_.push_back(host->second);
  }
  for (const Ranks& host : hosts_) host_order_.insert(host_order_.end(), host.begin(), host.end());
}

Ranks Team::in_group(Ranks ranks) const {
  for (int64_t& rank : ranks) rank = members_[rank];
  return ranks;
}

Ranks Team::global_ranks() const {
  Ranks ranks = members_;
  for (int64_t& rank : ranks) rank = roster_->global_ranks()[rank];
  return ranks;
}

void Team::await(Watch& watch, Watch::Need need, const std::function<Ranks()>& missing) const {
  for (uint64_t seen = 0; !missing().empty(); roster_->await_change(seen, watch.next_sleep())) {
    watch.check(*this, need, missing);
  }
}

void Team::send(int64_t peer, Topic topic, std::string_view body, Watch& watch,
                int attachment) const {
  await_sent(peer, roster_->send(members_[peer], topic, body, attachment), watch);
}

void Team::await_sent(int64_t peer, uint64_t mark, Watch& watch) const {
  if (mark == 0) return;
  await(watch, Watch::kNobody,
        [&] { return roster_->has_sent(members_[peer], mark) ? Ranks() : Ranks{peer}; });
}

std::vector<Message> Team::receive(const Ranks& peers, Topic topic, Watch& watch,
                                   Watch::Need need) const {
  Ranks missing = peers;
  await(watch, need, [&] {
    std::erase_if(missing,
                  [&](int64_t peer) { return roster_->has_message(members_[peer], topic); });
    return missing;
  });
  std::vector<Message> messages;
  messages.reserve(peers.size());
  for (const int64_t peer : peers) messages.push_back(roster_->take_message(members_[peer], topic));
  return messages;
}

Message Team::receive_any(Topic topic, Watch& watch) const {
  auto sender = others_.end();
  await(watch, Watch::kWholeTeam, [&] {
    sender = std::ranges::find_if(
        others_, [&](int64_t peer) { return roster_->has_message(members_[peer], topic); });
    return sender == others_.end() ? others_ : Ranks();
  });
  return roster_->take_message(members_[*sender], topic);
}

std::string Team::combine(std::string mine, const Merge& merge, Watch& watch) const {
  const Ranks& host = own_host();
  if (rank_ != host[0]) {
    send(host[0], Topic::kCall, mine, watch);
    return std::move(receive({host[0]}, Topic::kCall, watch)[0].body);
  }
  const Ranks followers(host.begin() + 1, host.end());
  for (const Message& theirs : receive(followers, Topic::kCall, watch, Watch::kWholeTeam)) {
    merge(mine, theirs.body);
  }
  combine_among_leaders(mine, merge, watch);
  for (const int64_t follower : followers) send(follower, Topic::kCall, mine, watch);
  return mine;
}

// A power of two of them swap values with ever more distant partners. Each of the others leaves its
// value with the leader before it.
void Team::combine_among_leaders(std::string& value, const Merge& merge, Watch& watch) const {
  const auto tell = [&](int64_t host) { send(hosts_[host][0], Topic::kCall, value, watch); };
  const auto hear = [&](int64_t host) {
    return std::move(receive({hosts_[host][0]}, Topic::kCall, watch)[0].body);
  };
  const auto players = static_cast<int64_t>(std::bit_floor(hosts_.size()));
  const int64_t pairs = std::ssize(hosts_) - players;
  const int64_t own = host_of(rank_);
  const bool is_paired = own < 2 * pairs;
  if (is_paired && own % 2 == 1) {
    tell(own - 1);
    value = hear(own - 1);
    return;
  }
  if (is_paired) merge(value, hear(own + 1));
  const int64_t seat = is_paired ? own / 2 : own - pairs;
  for (int64_t distance = 1; distance < players; distance *= 2) {
    const int64_t other_seat = seat ^ distance;
    const int64_t partner = other_seat < pairs ? 2 * other_seat : other_seat + pairs;
    tell(partner);
    std::string theirs = hear(partner);
    if (other_seat < seat) theirs.swap(value);
    merge(value, theirs);
  }
  if (is_paired) tell(own + 1);
}

std::vector<std::string> Team::all_gather(const std::string& mine, Watch& watch) const {
  const auto append = [](std::string& earlier, std::string_view later) { earlier += later; };
  const std::string all = combine(Writer().text(mine).bytes(), append, watch);
  std::vector<std::string> texts(size());
  for (Reader in(all); const int64_t rank : host_order_) texts[rank] = in.text();
  return texts;
}

}  // namespace ddpffi
