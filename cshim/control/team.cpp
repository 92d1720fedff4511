#include "control/team.h"

#include <algorithm>
#include <bit>

#include "base/wire.h"

namespace ddpffi {

Team::Team(const std::shared_ptr<PeerTable>& peer_table)
    : Team(peer_table, all_ranks(peer_table->size())) {}

Team::Team(std::shared_ptr<PeerTable> peer_table, Ranks members)
    : RankSet(std::move(peer_table), std::move(members)) {
  std::map<int64_t, int64_t> host_led_by;
  for (int64_t rank = 0; rank < size(); ++rank) {
    const auto [host, is_new] =
        host_led_by.try_emplace(peer_table_->leader_of(members_[rank]), std::ssize(hosts_));
    (is_new ? hosts_.emplace_back() : hosts_[host->second]).push_back(rank);
    if (is_new) leaders_.push_back(rank);
    host_of_.push_back(host->second);
  }
  for (const Ranks& host : hosts_) host_order_.insert(host_order_.end(), host.begin(), host.end());
}

void Team::send(int64_t peer, Topic topic, std::string_view body, WaitContext& waiter,
                int attachment) const {
  const int64_t member = members_[peer];
  waiter.await_sent(member, peer_table_->send(member, topic, body, attachment));
}

std::vector<Message> Team::receive(const Ranks& peers, Topic topic, WaitContext& waiter,
                                   WaitContext::Need need) const {
  Ranks missing = peers;
  waiter.await(*this, need, [&] {
    std::erase_if(missing,
                  [&](int64_t peer) { return peer_table_->has_message(members_[peer], topic); });
    return missing;
  });
  std::vector<Message> messages;
  messages.reserve(peers.size());
  for (const int64_t peer : peers)
    messages.push_back(peer_table_->take_message(members_[peer], topic));
  return messages;
}

Message Team::receive_any(Topic topic, WaitContext& waiter) const {
  auto sender = others_.end();
  waiter.await(*this, WaitContext::kWholeTeam, [&] {
    sender = std::ranges::find_if(
        others_, [&](int64_t peer) { return peer_table_->has_message(members_[peer], topic); });
    return sender == others_.end() ? others_ : Ranks();
  });
  return peer_table_->take_message(members_[*sender], topic);
}

std::string Team::combine(std::string mine, const Merge& merge, WaitContext& waiter) const {
  // Through its leader, a pair would take two trips.
  if (size() == 2) {
    combine_among(host_order_, mine, merge, waiter);
    return mine;
  }
  const Ranks& host = own_host();
  if (rank_ != host[0]) {
    send(host[0], Topic::kCall, mine, waiter);
    return std::move(receive({host[0]}, Topic::kCall, waiter)[0].body);
  }
  const Ranks followers(host.begin() + 1, host.end());
  for (const Message& theirs : receive(followers, Topic::kCall, waiter, WaitContext::kWholeTeam)) {
    merge(mine, theirs.body);
  }
  combine_among(leaders_, mine, merge, waiter);
  for (const int64_t follower : followers) send(follower, Topic::kCall, mine, waiter);
  return mine;
}

// Recursive doubling. If the number of ranks is not a power of two, each extra rank first gives its
// value to the rank before it, and gets the result from that one at the end.
void Team::combine_among(const Ranks& ranks, std::string& value, const Merge& merge,
                         WaitContext& waiter) const {
  const auto send_to = [&](int64_t index) { send(ranks[index], Topic::kCall, value, waiter); };
  const auto receive_from = [&](int64_t index) {
    return std::move(receive({ranks[index]}, Topic::kCall, waiter)[0].body);
  };
  const auto participants = static_cast<int64_t>(std::bit_floor(ranks.size()));
  const int64_t pairs = std::ssize(ranks) - participants;
  const int64_t own = std::ranges::find(ranks, rank_) - ranks.begin();
  const bool is_paired = own < 2 * pairs;
  if (is_paired && own % 2 == 1) {
    send_to(own - 1);
    value = receive_from(own - 1);
    return;
  }
  if (is_paired) merge(value, receive_from(own + 1));
  const int64_t position = is_paired ? own / 2 : own - pairs;
  for (int64_t distance = 1; distance < participants; distance *= 2) {
    const int64_t other_position = position ^ distance;
    const int64_t partner = other_position < pairs ? 2 * other_position : other_position + pairs;
    send_to(partner);
    std::string theirs = receive_from(partner);
    if (other_position < position) theirs.swap(value);
    merge(value, theirs);
  }
  if (is_paired) send_to(own + 1);
}

std::vector<std::string> Team::all_gather(const std::string& mine, WaitContext& waiter) const {
  const auto append = [](std::string& earlier, std::string_view later) { earlier += later; };
  const std::string all = combine(encode(mine), append, waiter);
  std::vector<std::string> texts(size());
  for (Reader in(all); const int64_t rank : host_order_) texts[rank] = in.read<std::string>();
  return texts;
}

}  // namespace ddpffi
