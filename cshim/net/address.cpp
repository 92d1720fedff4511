#include "net/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/future.h"

namespace ddpffi {
namespace {

struct Lookup {
  std::vector<SocketAddress> addresses;
  int status = 0;
};

// This may block for long, and cannot be interrupted, unless `flags` has AI_NUMERICHOST.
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

}  // namespace

SocketAddress::SocketAddress(const sockaddr* address, socklen_t size) : size_(size) {
  std::memcpy(&storage_, address, size);
}

std::optional<SocketAddress> SocketAddress::numeric(const std::string& host, int64_t port) {
  const Lookup lookup = look_up(host, port, AI_NUMERICHOST);
  if (lookup.addresses.empty()) return std::nullopt;
  return lookup.addresses.front();
}

SocketAddress SocketAddress::literal(const std::string& host, int64_t port) {
  if (const auto address = numeric(host, port)) return *address;
  fail(DDP_ERROR_SYSTEM, quote(host), " is not a network address");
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

std::optional<SocketAddress> SocketAddress::peer_of(const Fd& socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (getpeername(socket.get(), address, &size) != 0) return std::nullopt;
  return SocketAddress(address, size);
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

std::string bare_host(const std::string& host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  std::string bare = bracketed ? host.substr(1, host.size() - 2) : host;
  const bool is_name =
      !bracketed && !bare.empty() && bare.size() <= 255 &&
      std::ranges::all_of(bare, [](unsigned char letter) {
        return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
      });
  require(is_name || SocketAddress::numeric(bare, 0), quote(host),
          " is not a host name or an IP address");
  return bare;
}

std::vector<SocketAddress> resolve(const std::string& host, int64_t port, const GivesUp& gives_up,
                                   std::string& problem) {
  if (const auto address = SocketAddress::numeric(host, port)) return {*address};
  if (lower_case(host) == "localhost") {
    return {SocketAddress::literal("127.0.0.1", port), SocketAddress::literal("::1", port)};
  }
  // getaddrinfo cannot be interrupted, so it runs on a thread that can be abandoned.
  Future<Lookup> answer;
  answer.start("ddpffi-lookup", [host, port] { return look_up(host, port, 0); });
  while (!answer.wait_for(kPollInterval)) {
    if (gives_up()) {
      problem = "looking up the name got no answer";
      return {};
    }
  }
  Lookup lookup = answer.get();
  if (lookup.status != 0) problem = gai_strerror(lookup.status);
  return std::move(lookup.addresses);
}

int family_of(const std::string& address) {
  return address.find(':') == std::string::npos ? AF_INET : AF_INET6;
}

std::string host_and_port(const std::string& host, int64_t port) {
  return host.find(':') == std::string::npos ? concat(host, ':', port)
                                             : concat('[', host, "]:", port);
}

}  // namespace ddpffi
