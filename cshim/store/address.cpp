#include "store/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <strings.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>

#include "base/error.h"

namespace ddpffi::tcp {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Lookup {
  std::vector<SocketAddress> addresses;
  int status = 0;
};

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

SocketAddress literal(const char* host, int64_t port) {
  return look_up(host, port, AI_NUMERICHOST).addresses.at(0);
}

template <class Value>
void set_option(const Fd& socket, int level, int name, Value value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

template <class Value>
Value socket_option(const Fd& socket, int name) {
  Value value{};
  socklen_t size = sizeof value;
  if (getsockopt(socket.get(), SOL_SOCKET, name, &value, &size) != 0) fail_errno("ask a socket");
  return value;
}

// 0, or the errno that the attempt ended with.
int finish_connecting(const Fd& socket, Millis patience, StoreCall& call) {
  const Clock::time_point asked = Clock::now();
  while (!await_socket(socket, POLLOUT, kPollInterval)) {
    call.look_around();
    if (call.overdue(asked) || Clock::now() - asked > patience) return ETIMEDOUT;
  }
  return socket_option<int>(socket, SO_ERROR);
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

std::string host_and_port(const std::string& host, int64_t port) {
  return host.find(':') == std::string::npos ? concat(host, ':', port)
                                             : concat('[', host, "]:", port);
}

std::vector<SocketAddress> resolve(const std::string& host, int64_t port, StoreCall& call,
                                   std::string& problem) {
  if (const auto address = SocketAddress::numeric(host, port)) return {*address};
  if (strcasecmp(host.c_str(), "localhost") == 0) {
    return {literal("127.0.0.1", port), literal("::1", port)};
  }
  // getaddrinfo cannot be interrupted, so it gets a thread that we can walk away from.
  const auto task = std::make_shared<std::packaged_task<Lookup()>>(
      [host, port] { return look_up(host, port, 0); });
  std::future<Lookup> answer = task->get_future();
  start_library_thread("ddpffi-lookup", [task] { (*task)(); }).detach();
  const Clock::time_point asked = Clock::now();
  while (answer.wait_for(kPollInterval) != std::future_status::ready) {
    call.look_around();
    if (call.overdue(asked)) {
      problem = "looking up the name got no answer";
      return {};
    }
  }
  Lookup lookup = answer.get();
  if (lookup.status != 0) problem = gai_strerror(lookup.status);
  return std::move(lookup.addresses);
}

SocketAddress every_interface(int64_t port) {
  const int probe = socket(AF_INET6, kStream, 0);
  if (probe >= 0) close(probe);
  return literal(probe >= 0 ? "::" : "0.0.0.0", port);
}

std::optional<std::string> source_host_toward(const std::string& host, int64_t port,
                                              StoreCall& call) {
  std::string problem;
  for (const SocketAddress& destination : resolve(host, port, call, problem)) {
    const int created = socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (created < 0) continue;
    const Fd probe(created, "open a socket");
    if (connect(probe.get(), destination.get(), destination.size()) == 0) {
      return SocketAddress::bound_to(probe).host();
    }
  }
  return std::nullopt;
}

Fd listen_at(const SocketAddress& address) {
  const std::string action = "listen on " + address.text() + " for the store";
  Fd listener(socket(address.family(), kStream, 0), action);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.get(), address.get(), address.size()) != 0 ||
      listen(listener.get(), std::numeric_limits<int>::max()) != 0) {
    fail_errno(action);
  }
  return listener;
}

Fd try_connect(const SocketAddress& address, Millis patience, StoreCall& call,
               std::string& problem) {
  const int created = socket(address.family(), kStream, 0);
  if (created < 0 && errno == EAFNOSUPPORT) {
    problem = std::generic_category().message(errno);
    return {};
  }
  Fd connection(created, "open a socket to the store");
  // The port that we are given may be the one that the server is about to ask for.
  set_option(connection, SOL_SOCKET, SO_REUSEADDR, 1);
  int status = connect(connection.get(), address.get(), address.size()) == 0 ? 0 : errno;
  if (status == EINPROGRESS) status = finish_connecting(connection, patience, call);
  // With no server there yet, TCP then connects the socket to itself.
  if (status == 0 && address.family() != AF_UNIX &&
      SocketAddress::bound_to(connection).text() == address.text()) {
    set_option(connection, SOL_SOCKET, SO_LINGER, linger{1, 0});
    status = ECONNREFUSED;
  }
  if (status == 0 && !admit_peer(connection)) status = EACCES;
  if (status == 0) return connection;
  problem = std::generic_category().message(status);
  return {};
}

bool admit_peer(const Fd& socket) {
  if (socket_option<int>(socket, SO_DOMAIN) == AF_UNIX) {
    return socket_option<ucred>(socket, SO_PEERCRED).uid == geteuid();
  }
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // A host that vanishes sends nothing. These seconds and probes notice within a minute.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 6);
  return true;
}

bool await_socket(const Fd& socket, int events, Millis longest) {
  pollfd watched{socket.get(), static_cast<int16_t>(events), 0};
  return poll(&watched, 1, static_cast<int>(longest.count())) > 0;
}

}  // namespace ddpffi::tcp
