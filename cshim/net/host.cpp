#include "net/host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/error.h"

namespace ddpffi {
namespace {

struct Interface {
  std::string name;
  std::string address;
};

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
        found.push_back({entry->ifa_name, address});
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

bool reaches_other_hosts(const std::string& host) {
  return !host.empty() && !SocketAddress::literal(host, 0).is_loopback();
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
  // Machines cloned from one snapshot share a boot id, but not their addresses.
  std::string addresses;
  for (const Interface& interface : interfaces()) addresses += interface.address + ' ';
  return concat(boot_id(), ' ', namespace_inode("/proc/thread-self/ns/net"), ' ',
                std::hash<std::string>()(addresses));
}

std::string pid_space_identity() {
  const ino_t inode = namespace_inode("/proc/self/ns/pid");
  return inode == 0 ? "" : concat(network_identity(), ' ', inode);
}

SocketAddress every_interface(int64_t port) {
  const int probe = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe >= 0) close(probe);
  return SocketAddress::literal(probe >= 0 ? "::" : "0.0.0.0", port);
}

// Connecting a datagram socket picks a route and sends nothing.
std::optional<std::string> source_host_toward(const std::vector<SocketAddress>& destinations) {
  for (const SocketAddress& destination : destinations) {
    const int created = socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (created < 0) continue;
    const Fd probe(created, "open a socket");
    if (connect(probe.get(), destination.get(), destination.size()) == 0) {
      return SocketAddress::bound_to(probe).host();
    }
  }
  return std::nullopt;
}

std::string announced_address(const std::string& own_hint) {
  if (const char* names = getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != '\0') {
    const std::string name(names, std::strcspn(names, ","));
    for (const Interface& interface : interfaces()) {
      if (interface.name == name) return interface.address;
    }
    fail(DDP_ERROR_INVALID_ARGUMENT, "GLOO_SOCKET_IFNAME names '", name,
         "', which is no interface with an address");
  }
  return reaches_other_hosts(own_hint) ? own_hint : "";
}

std::string reachable_address(const std::string& own_hint,
                              const std::vector<std::string>& peer_hints) {
  if (std::string announced = announced_address(own_hint); !announced.empty()) return announced;
  for (const std::string& hint : peer_hints) {
    if (!reaches_other_hosts(hint)) continue;
    if (const auto host = source_host_toward({SocketAddress::literal(hint, 9)})) return *host;
  }
  for (const Interface& interface : interfaces()) {
    if (reaches_other_hosts(interface.address)) return interface.address;
  }
  fail(DDP_ERROR_SYSTEM, "the ranks are on several hosts, but this one has no network address");
}

}  // namespace ddpffi
