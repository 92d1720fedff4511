#include "links/topology.h"

#include <algorithm>
#include <map>

#include "net/socket.h"

namespace ddpffi {

Topology::Topology(std::vector<PeerInfo> infos) : infos_(std::move(infos)) {
  std::map<std::string, int64_t> first_on;
  for (int64_t rank = 0; const PeerInfo& info : infos_) {
    const std::string place = info.socket_name.empty()
                                  ? info.secret
                                  : concat(info.network, '/', info.user, '/', info.simulated_host);
    host_of_.push_back(first_on.try_emplace(place, rank++).first->second);
  }
}

SocketAddress Topology::address_of(int64_t rank, int64_t from) const {
  return share_host(rank, from) ? address_on_this_host(info(rank).socket_name)
                                : SocketAddress::literal(info(rank).address, info(rank).port);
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
  const PeerInfo& first = info(members[0]);
  for (int64_t place = 0; place < std::ssize(members); ++place) {
    const PeerInfo& other = info(members[place]);
    if (other.network != first.network) {
      return {name_rank(place), " is on another host or network namespace than ", name_rank(0)};
    }
    if (other.user != first.user) return {name_rank(place), " runs as another user"};
    if (other.simulated_host != first.simulated_host) {
      return {name_rank(place), " has another DDPFFI_SIMULATED_HOST than ", name_rank(0)};
    }
    if (other.socket_name.empty()) return {name_rank(place), " may not use Unix sockets"};
  }
  return {};
}

std::string Topology::transport_address(int64_t rank, const Ranks& members) const {
  const PeerInfo& own = info(members[rank]);
  const auto is_near = [&](int64_t member) { return info(member).network == own.network; };
  return std::ranges::all_of(members, is_near) ? "127.0.0.1" : own.address;
}

}  // namespace ddpffi
