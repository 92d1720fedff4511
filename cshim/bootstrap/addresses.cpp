#include "bootstrap/addresses.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"

namespace ddpffi {
namespace {

// Every rank reads every offer, and a host can have thousands of addresses.
constexpr size_t kMaxOffered = 8;

using Offers = std::vector<AddressOffer>;

std::set<std::string> addresses_of_several_hosts(const Topology& topology) {
  std::map<std::string_view, std::string_view> networks;
  std::set<std::string> shared;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    const PeerInfo& info = topology.info(rank);
    for (const std::string& address : info.offer.own) {
      if (networks.try_emplace(address, info.network).first->second != info.network) {
        shared.insert(address);
      }
    }
  }
  return shared;
}

// A rank with no address at all reports that by itself.
bool lacks_family(const AddressOffer& offer, int family) {
  return !offer.own.empty() && std::ranges::count(offer.own, family, family_of) == 0;
}

int common_family(const Offers& offers) {
  const auto first_without = [&](int family) {
    return std::ranges::find_if(offers,
                                [&](const auto& each) { return lacks_family(each, family); }) -
           offers.begin();
  };
  const int64_t no_ipv4 = first_without(AF_INET);
  const int64_t no_ipv6 = first_without(AF_INET6);
  if (no_ipv4 == std::ssize(offers) && no_ipv6 == std::ssize(offers)) {
    for (const AddressOffer& offer : offers) {
      if (!offer.store.empty()) return family_of(offer.store);
    }
    return offers[0].own.empty() ? AF_INET : family_of(offers[0].own[0]);
  }
  if (no_ipv4 == std::ssize(offers)) return AF_INET;
  if (no_ipv6 == std::ssize(offers)) return AF_INET6;
  throw Error(DDP_ERROR_MISMATCH,
              {"the hosts have no address family in common: ", name_rank(no_ipv6),
               " has only IPv4, at ", offers[no_ipv6].own[0], ", and ", name_rank(no_ipv4),
               " only IPv6, at ", offers[no_ipv4].own[0]},
              {no_ipv6, no_ipv4});
}

std::string source_toward(const std::string& address) {
  return route_toward({SocketAddress::literal(address, 9)}).local;
}

bool shares_subnet(const Interface& interface, const Offers& others) {
  return std::ranges::all_of(others, [&](const AddressOffer& other) {
    return std::ranges::any_of(other.own,
                               [&](const auto& at) { return interface.has_in_subnet(at); });
  });
}

// `usable` is not empty.
std::string best_address(const std::vector<Interface>& usable, const AddressOffer& mine,
                         const Offers& others) {
  const auto is_usable = [&](const std::string& address) {
    return std::ranges::count(usable, address, &Interface::address) > 0;
  };
  for (const AddressOffer& other : others) {
    if (is_usable(other.store)) return other.store;
  }
  if (!mine.store.empty() && is_usable(mine.own[0])) return mine.own[0];
  // Others may reach this host's store at a service's address, which is none of its own.
  for (const AddressOffer& other : others) {
    if (other.store.empty() || other.own.empty()) continue;
    if (std::string source = source_toward(other.own[0]); is_usable(source)) return source;
  }
  for (const Interface& interface : usable) {
    if (interface.has_carrier && shares_subnet(interface, others)) return interface.address;
  }
  for (const std::string& address : others[0].own) {
    if (std::string source = source_toward(address); is_usable(source)) return source;
  }
  return usable[0].address;
}

}  // namespace

AddressChoice::AddressChoice(Route to_store)
    : to_store_(std::move(to_store)), interfaces_(outside_interfaces(to_store_.local)) {}

AddressOffer AddressChoice::offer() const {
  AddressOffer offer;
  for (const Interface& interface : interfaces_) {
    if (offer.own.size() < kMaxOffered) offer.own.push_back(interface.address);
  }
  if (!offer.own.empty() && offer.own[0] == to_store_.local &&
      to_store_.remote != to_store_.local &&
      std::ranges::count(interfaces_, to_store_.remote, &Interface::address) == 0) {
    offer.store = to_store_.remote;
  }
  return offer;
}

std::string AddressChoice::choose(const Topology& topology, int64_t rank) const {
  const std::set<std::string> shared = addresses_of_several_hosts(topology);
  Offers offers;
  Offers others;
  for (int64_t each = 0; each < topology.size(); ++each) {
    AddressOffer& offer = offers.emplace_back(topology.info(each).offer);
    std::erase_if(offer.own, [&](const auto& address) { return shared.contains(address); });
    if (topology.info(each).network != topology.info(rank).network) others.push_back(offer);
  }
  // The ranks of different users count as different hosts.
  if (others.empty()) return "127.0.0.1";
  if (const std::string chosen = chosen_interface(); interfaces_.empty()) {
    require(chosen.empty(), "GLOO_SOCKET_IFNAME names '", chosen,
            "', which is no interface with an address");
    fail(DDP_ERROR_SYSTEM, "the ranks are on several hosts, but this one has no network address");
  }
  if (offers[rank].own.empty()) {
    fail(DDP_ERROR_SYSTEM, "the ranks are on several hosts, but this one's address ",
         interfaces_[0].address, " is another's too",
         chosen_interface().empty() ? "" : ": name another interface in GLOO_SOCKET_IFNAME");
  }
  const int family = common_family(offers);
  std::vector<Interface> usable = interfaces_;
  std::erase_if(usable, [&](const Interface& each) {
    return family_of(each.address) != family || shared.contains(each.address);
  });
  return best_address(usable, offers[rank], others);
}

}  // namespace ddpffi
