#include "net/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace ddpffi {

Lookup look_up(const std::string& host, int64_t port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  Lookup lookup;
  lookup.status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (lookup.status != 0) return lookup;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    lookup.addresses.emplace_back(found->ai_addr, found->ai_addrlen);
  }
  return lookup;
}

SocketAddress::SocketAddress(const sockaddr* address, socklen_t size) : size_(size) {
  std::memcpy(&storage_, address, size);
}

std::optional<SocketAddress> SocketAddress::numeric(const std::string& host, int64_t port) {
  const Lookup lookup = look_up(host, port, AI_NUMERICHOST);
  if (lookup.addresses.empty()) return std::nullopt;
  return lookup.addresses.front();
}

SocketAddress SocketAddress::abstract(const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return {reinterpret_cast<sockaddr*>(&address),
          static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)};
}

SocketAddress SocketAddress::bound_to(const Fd& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (getsockname(socket.get(), address, &size) != 0) fail_errno("find a socket's address");
  return {address, size};
}

int64_t SocketAddress::port() const {
  if (family() == AF_UNIX) return 0;
  return ntohs(family() == AF_INET ? reinterpret_cast<const sockaddr_in*>(get())->sin_port
                                   : reinterpret_cast<const sockaddr_in6*>(get())->sin6_port);
}

std::string SocketAddress::host() const {
  if (family() == AF_UNIX) return "127.0.0.1";
  std::array<char, NI_MAXHOST> buffer{};
  getnameinfo(get(), size_, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string_view host = buffer.data();
  const std::string_view mapped = "::ffff:";
  const bool is_ipv4 = host.starts_with(mapped) && host.find('.') != std::string_view::npos;
  return std::string(is_ipv4 ? host.substr(mapped.size()) : host);
}

std::string SocketAddress::text() const {
  if (family() != AF_UNIX) return host_and_port(host(), port());
  return concat('@', reinterpret_cast<const sockaddr_un*>(get())->sun_path + 1);
}

bool SocketAddress::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

bool SocketAddress::is_wildcard() const { return host() == "0.0.0.0" || host() == "::"; }

std::string host_and_port(const std::string& host, int64_t port) {
  return host.find(':') == std::string::npos ? concat(host, ':', port)
                                             : concat('[', host, "]:", port);
}

}  // namespace ddpffi
