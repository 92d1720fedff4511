#include "net/host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/error.h"
#include "base/process.h"
#include "net/address.h"

namespace ddpffi {
namespace {

SocketAddress socket_address(const Endpoint& endpoint, bool is_unix) {
  if (is_unix) return SocketAddress::abstract(endpoint.address);
  if (const auto address = SocketAddress::numeric(endpoint.address, endpoint.port)) return *address;
  fail(DDP_ERROR_SYSTEM, "'", endpoint.address, "' is not a network address");
}

Fd open_socket(const SocketAddress& address, int type) {
  return {socket(address.family(), type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"};
}

// A host that vanishes sends nothing, so only probes notice it: after about half a minute.
void tune_tcp(const Fd& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

bool is_same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Fd bind_and_listen(const SocketAddress& address, const std::string& name) {
  Fd socket = open_socket(address, SOCK_STREAM);
  if (bind(socket.get(), address.get(), address.size()) != 0 || listen(socket.get(), 4096) != 0) {
    fail_errno("listen on " + name);
  }
  return socket;
}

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

std::string boot_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

ino_t namespace_inode(const char* path) {
  struct stat status{};
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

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

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("::ffff:127.") || address == "::1";
}

std::string reachable_address(const std::string& own_hint,
                              const std::vector<std::string>& peer_hints) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): we never change the environment
  if (const char* names = getenv("GLOO_SOCKET_IFNAME"); names != nullptr && *names != '\0') {
    const std::string name(names, std::strcspn(names, ","));
    for (const Interface& interface : interfaces()) {
      if (interface.name == name) return interface.address;
    }
    fail(DDP_ERROR_INVALID_ARGUMENT, "GLOO_SOCKET_IFNAME names '", name,
         "', which is no interface with an address");
  }
  if (!own_hint.empty() && !is_loopback(own_hint)) return own_hint;
  for (const std::string& hint : peer_hints) {
    if (hint.empty() || is_loopback(hint)) continue;
    // Connecting a datagram socket picks a route and sends nothing.
    const SocketAddress peer = socket_address({hint, 9}, false);
    const Fd probe = open_socket(peer, SOCK_DGRAM);
    if (connect(probe.get(), peer.get(), peer.size()) == 0) {
      return SocketAddress::bound_to(probe).host();
    }
  }
  for (const Interface& interface : interfaces()) {
    if (!is_loopback(interface.address)) return interface.address;
  }
  fail(DDP_ERROR_SYSTEM, "the ranks are on several hosts, but this one has no network address");
}

Listening listen_unix() {
  const Endpoint endpoint{"ddpffi-" + random_token(), 0};
  return {bind_and_listen(socket_address(endpoint, true), "a Unix socket"), endpoint};
}

Listening listen_tcp(const std::string& address) {
  Fd socket = bind_and_listen(socket_address({address, 0}, false), address);
  const SocketAddress bound = SocketAddress::bound_to(socket);
  return {std::move(socket), {bound.host(), bound.port()}};
}

Fd start_connecting(const Endpoint& endpoint) {
  const bool is_unix = endpoint.port == 0;
  const SocketAddress address = socket_address(endpoint, is_unix);
  Fd socket = open_socket(address, SOCK_STREAM);
  if (!is_unix) tune_tcp(socket);
  if (connect(socket.get(), address.get(), address.size()) != 0 && errno != EINPROGRESS) {
    fail_errno("connect to it");
  }
  if (is_unix && !is_same_user(socket)) fail(DDP_ERROR_SYSTEM, "another user has its socket");
  return socket;
}

Fd accept_connection(const Listening& listening) {
  const int accepted =
      accept4(listening.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (accepted < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  Fd socket(accepted, "accept a connection");
  if (listening.endpoint.port != 0) {
    tune_tcp(socket);
  } else if (!is_same_user(socket)) {
    return {};
  }
  return socket;
}

}  // namespace ddpffi
