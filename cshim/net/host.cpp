#include "net/host.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <list>
#include <map>

#include "base/error.h"
#include "base/variables.h"

namespace ddpffi {
namespace {

// IPv4 first. Link-local IPv6 addresses mean nothing to another host without a scope.
std::vector<Interface> interfaces() {
  std::vector<Interface> found;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      const std::string address = SocketAddress(entry->ifa_addr, size).host();
      if ((entry->ifa_flags & IFF_UP) != 0 && !address.starts_with("fe80:")) {
        found.push_back({entry->ifa_name, address,
                         entry->ifa_netmask ? SocketAddress(entry->ifa_netmask, size).host() : "",
                         (entry->ifa_flags & IFF_RUNNING) != 0});
      }
    }
  }
  freeifaddrs(first);
  return found;
}

ino_t namespace_inode(const char* path) {
  struct stat status{};
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

// The interface of the default route with the least metric, or an empty name.
std::string default_interface(int family) {
  const bool is_ipv4 = family == AF_INET;
  std::ifstream table(is_ipv4 ? "/proc/thread-self/net/route" : "/proc/thread-self/net/ipv6_route");
  std::map<uint64_t, std::string> by_metric;
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    const std::vector<std::string> row(std::istream_iterator<std::string>(words), {});
    if (row.size() < 10 || (is_ipv4 ? row[7] != "00000000" : row[1] != "00")) continue;
    const std::string& name = row[is_ipv4 ? 0 : 9];
    const uint64_t metric = std::strtoull(row[is_ipv4 ? 6 : 5].c_str(), nullptr, is_ipv4 ? 10 : 16);
    if (name != "lo") by_metric.try_emplace(metric, name);
  }
  return by_metric.empty() ? "" : by_metric.begin()->second;
}

}  // namespace

std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string host_name() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string network_identity() {
  std::string addresses;
  for (const Interface& interface : interfaces()) addresses += interface.address + ' ';
  return concat(boot_id(), ' ', namespace_inode("/proc/thread-self/ns/net"), ' ',
                std::hash<std::string>()(addresses));
}

std::string_view without_addresses(std::string_view identity) {
  return identity.substr(0, identity.rfind(' '));
}

bool is_own_address(const std::string& address) {
  return std::ranges::count(interfaces(), address, &Interface::address) > 0;
}

std::string pid_space_identity() {
  const ino_t inode = namespace_inode("/proc/self/ns/pid");
  return inode == 0 ? "" : concat(boot_id(), ' ', inode);
}

SocketAddress every_interface(int64_t port) {
  const int probe = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe >= 0) close(probe);
  return SocketAddress::literal(probe >= 0 ? "::" : "0.0.0.0", port);
}

// Connecting a datagram socket picks a route and sends nothing.
Route route_toward(const std::vector<SocketAddress>& destinations) {
  for (const SocketAddress& destination : destinations) {
    const int created = socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (created < 0) continue;
    const Fd probe(created, "open a socket");
    if (connect(probe.get(), destination.get(), destination.size()) == 0) {
      return {SocketAddress::bound_to(probe).host(), destination.host()};
    }
  }
  return {};
}

bool Interface::has_in_subnet(const std::string& other_address) const {
  const int family = family_of(address);
  std::array<uint8_t, sizeof(in6_addr)> ours{};
  std::array<uint8_t, sizeof(in6_addr)> theirs{};
  std::array<uint8_t, sizeof(in6_addr)> mask{};
  if (inet_pton(family, address.c_str(), ours.data()) != 1 ||
      inet_pton(family, other_address.c_str(), theirs.data()) != 1 ||
      inet_pton(family, netmask.c_str(), mask.data()) != 1) {
    return false;
  }
  for (size_t index = 0; index < mask.size(); ++index) {
    if (((ours[index] ^ theirs[index]) & mask[index]) != 0) return false;
  }
  return true;
}

std::string chosen_interface() {
  const std::string names = variable("GLOO_SOCKET_IFNAME").value_or("");
  return std::string(trimmed(std::string_view(names).substr(0, names.find(','))));
}

std::vector<Interface> outside_interfaces(const std::string& preferred) {
  const std::string chosen = chosen_interface();
  std::vector<Interface> found = interfaces();
  std::erase_if(found, [&](const Interface& each) {
    return chosen.empty() ? SocketAddress::literal(each.address, 0).is_loopback()
                          : each.name != chosen;
  });
  if (found.size() <= 1) return found;
  const std::string ipv4_default = default_interface(AF_INET);
  const std::string ipv6_default = default_interface(AF_INET6);
  const auto drawbacks = [&](const Interface& each) {
    const bool is_ipv4 = family_of(each.address) == AF_INET;
    return std::tuple(each.address != preferred, !each.has_carrier,
                      each.address.starts_with("169.254."),
                      each.name != (is_ipv4 ? ipv4_default : ipv6_default));
  };
  // A list's sort is stable, so equally good ones stay in the system's order.
  std::list<Interface> sorted(found.begin(), found.end());
  sorted.sort([&](const Interface& a, const Interface& b) { return drawbacks(a) < drawbacks(b); });
  found.assign(sorted.begin(), sorted.end());
  return found;
}

}  // namespace ddpffi
