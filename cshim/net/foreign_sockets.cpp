#include "net/foreign_sockets.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "net/socket.h"

namespace ddpffi {
namespace {

struct ForeignSocket {
  int descriptor;
  SocketAddress local;
  // The same as `local` for a listener.
  SocketAddress peer;
};

// `state` is one of the kernel's, such as TCP_LISTEN.
std::vector<ForeignSocket> tcp_sockets_in(int state) {
  std::vector<ForeignSocket> found;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unreadable)) {
    const auto number = static_cast<int>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(number, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) continue;
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof storage;
    if (info.tcpi_state != state || getsockname(number, address, &size) != 0) continue;
    const SocketAddress local(address, size);
    // Unlike getpeername, this works while the socket is connecting.
    if (state == TCP_LISTEN || getsockopt(number, SOL_SOCKET, SO_PEERNAME, address, &size) == 0) {
      found.push_back({number, local, SocketAddress(address, size)});
    }
  }
  return found;
}

// By its path, since the number may by now be that of another thread's file.
ino_t inode_of(int descriptor) {
  struct stat status{};
  return stat(concat("/proc/self/fd/", descriptor).c_str(), &status) == 0 ? status.st_ino : 0;
}

bool occurs_in(std::string_view value, const SocketAddress& address) {
  const size_t size = address.family() == AF_INET ? offsetof(sockaddr_in, sin_zero)
                                                  : offsetof(sockaddr_in6, sin6_scope_id);
  const std::string_view bytes(reinterpret_cast<const char*>(address.get()), size);
  return value.find(bytes) != std::string_view::npos;
}

}  // namespace

bool listens_on(int64_t port) {
  return std::ranges::any_of(tcp_sockets_in(TCP_LISTEN),
                             [&](const ForeignSocket& each) { return each.local.port() == port; });
}

std::optional<Route> find_connection_to(const std::vector<SocketAddress>& addresses) {
  for (const ForeignSocket& each : tcp_sockets_in(TCP_ESTABLISHED)) {
    if (std::ranges::count(addresses, each.peer.text(), &SocketAddress::text) > 0) {
      return Route{each.local.host(), each.peer.host()};
    }
  }
  return std::nullopt;
}

void GlooPorts::note_own(std::string_view value) {
  const std::lock_guard lock(mutex_);
  for (const ForeignSocket& each : tcp_sockets_in(TCP_LISTEN)) {
    if (occurs_in(value, each.local)) listeners_[each.descriptor] = inode_of(each.descriptor);
  }
}

void GlooPorts::note_peers(std::string_view value, int64_t rank) {
  const std::lock_guard lock(mutex_);
  peers_values_.emplace(rank, value);
}

void GlooPorts::throw_if_blocked() {
  const std::lock_guard lock(mutex_);
  if (!next_look_.expired()) return;
  next_look_ = Deadline(next_look_.timeout());
  std::map<std::string, RunningTime> before = std::exchange(first_seen_, {});
  for (const ForeignSocket& each : tcp_sockets_in(TCP_SYN_SENT)) {
    const RunningTime since = before.try_emplace(each.peer.text(), running_time()).first->second;
    first_seen_[each.peer.text()] = since;
    if (running_time() - since < connect_timeout()) continue;
    if (const auto error = blame(each.peer, ETIMEDOUT)) throw Error(*error);
  }
}

// Gloo writes "[address]:port", and some of its releases swap the two bytes of the port.
std::optional<Error> GlooPorts::explain(std::string_view gloo_message) {
  const size_t end = gloo_message.rfind("]:");
  const size_t start = gloo_message.rfind('[', end);
  if (end == std::string_view::npos || start == std::string_view::npos) return std::nullopt;
  const std::string host(gloo_message.substr(start + 1, end - start - 1));
  uint16_t written = 0;
  std::from_chars(gloo_message.begin() + end + 2, gloo_message.end(), written);
  const std::lock_guard lock(mutex_);
  for (const int cause : {ECONNREFUSED, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT}) {
    if (gloo_message.find(describe_errno(cause)) == std::string_view::npos) continue;
    for (const uint16_t port : {written, __builtin_bswap16(written)}) {
      const std::optional<SocketAddress> address = SocketAddress::numeric(host, port);
      if (auto error = address ? blame(*address, cause) : std::nullopt) return error;
    }
  }
  return std::nullopt;
}

std::optional<Error> GlooPorts::blame(const SocketAddress& address, int error_number) const {
  for (const auto& [rank, value] : peers_values_) {
    if (!occurs_in(value, address)) continue;
    return Error(DDP_ERROR_PEER_LOST,
                 {"Gloo on ", rank < 0 ? Text("another rank") : name_rank(rank), ' ',
                  describe_unreachable(address, error_number)},
                 rank < 0 ? Ranks() : Ranks{rank});
  }
  return std::nullopt;
}

// Gloo aborts the process if its listener is closed or shut down. One that is bound to an interface
// which does not exist gets no packets. Before Linux 5.7 only root may do that.
void GlooPorts::close_own() {
  constexpr int kNoSuchInterface = INT32_MAX;
  const std::lock_guard lock(mutex_);
  for (const auto& [descriptor, inode] : listeners_) {
    if (inode_of(descriptor) != inode) continue;
    setsockopt(descriptor, SOL_SOCKET, SO_BINDTOIFINDEX, &kNoSuchInterface,
               sizeof kNoSuchInterface);
  }
}

}  // namespace ddpffi
