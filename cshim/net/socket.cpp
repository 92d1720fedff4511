#include "net/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "base/error.h"

namespace ddpffi::tcp {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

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
