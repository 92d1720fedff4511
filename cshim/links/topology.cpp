#include "control/topology.h"

#include <algorithm>
#include <map>

#include "base/wire.h"
#include "net/socket.h"

namespace ddpffi {

// Every release starts with the terms, which hold its protocol's version.
std::string Card::pack() const {
  Writer out;
  out.text(terms).text(secret).text(network).text(pid_space).number(pid).number(user);
  out.text(address_hint).text(socket_name).text(address).number(port);
  return out.number(launched_rank).text(place).bytes();
}

Card Card::unpack(std::string_view bytes) {
  Reader in(bytes);
  return {in.text(), in.text(), in.text(), in.text(),   in.number(), in.number(),
          in.text(), in.text(), in.text(), in.number(), in.number(), in.text()};
}

Topology::Topology(std::vector<Card> cards) : cards_(std::move(cards)) {
  std::map<std::string, int64_t> first_on;
  for (int64_t rank = 0; const Card& card : cards_) {
    const std::string place =
        card.socket_name.empty() ? card.secret : card.network + '/' + std::to_string(card.user);
    host_of_.push_back(first_on.try_emplace(place, rank++).first->second);
  }
}

SocketAddress Topology::address_of(int64_t rank, int64_t caller) const {
  return share_host(rank, caller) ? address_on_this_host(card(rank).socket_name)
                                  : SocketAddress::literal(card(rank).address, card(rank).port);
}

std::vector<Ranks> Topology::hosts_of(const Ranks& members) const {
  std::vector<Ranks> hosts;
  std::map<int64_t, size_t> numbers;
  for (int64_t place = 0; place < std::ssize(members); ++place) {
    const auto [known, is_new] = numbers.try_emplace(host_of_[members[place]], hosts.size());
    (is_new ? hosts.emplace_back() : hosts[known->second]).push_back(place);
  }
  return hosts;
}

Text Topology::why_apart(const Ranks& members) const {
  const Card& first = card(members[0]);
  for (int64_t place = 0; place < std::ssize(members); ++place) {
    const Card& other = card(members[place]);
    if (other.network != first.network) {
      return {name_rank(place), " is on another host or network namespace than ", name_rank(0)};
    }
    if (other.user != first.user) return {name_rank(place), " runs as another user"};
    if (other.socket_name.empty()) return {name_rank(place), " may not use Unix sockets"};
  }
  return {};
}

std::string Topology::transport_address(int64_t rank, const Ranks& members) const {
  const Card& own = card(members[rank]);
  const auto is_near = [&](int64_t member) { return card(member).network == own.network; };
  return std::ranges::all_of(members, is_near) ? "127.0.0.1" : own.address;
}

}  // namespace ddpffi
