#include "net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/process.h"

namespace ddpffi {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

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

// accept(2) also passes on the network's errors for the one connection that it was taking.
bool spares_listener(int accept_error) {
  constexpr std::array kErrors{EAGAIN,     EINTR,       ECONNABORTED, EPERM,  EPROTO,
                               ENETDOWN,   ENOPROTOOPT, EHOSTDOWN,    ENONET, EHOSTUNREACH,
                               EOPNOTSUPP, ENETUNREACH, ETIMEDOUT};
  return std::ranges::count(kErrors, accept_error) > 0;
}

// A host that vanishes sends nothing. Probes notice that on an idle connection, and the user
// timeout on one with data that it has not acknowledged.
void tune_tcp(const Fd& socket) {
  const int timeout_ms = static_cast<int>(host_timeout().count());
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, std::max(1, timeout_ms / 3000));
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, std::max(1, timeout_ms / 6000));
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, timeout_ms);
}

bool is_same_user(const Fd& socket) {
  return socket_option<ucred>(socket, SO_PEERCRED).uid == geteuid();
}

}  // namespace

Millis host_timeout() {
  static constexpr const char* kName = "DDPFFI_HOST_TIMEOUT";
  static constexpr Millis kDefault = std::chrono::seconds(30);
  return read_or_recall(kDefault, [] {
    const Millis timeout = seconds_from_environment(kName, kDefault);
    require(timeout >= std::chrono::seconds(1) && timeout <= std::chrono::hours(24), kName,
            " must be from 1 to 86400 seconds");
    return timeout;
  });
}

Fd listen_at(const SocketAddress& address, const std::string& purpose) {
  // A bad setting is refused here, where there is still a caller to tell.
  host_timeout();
  const std::string action = "listen on " + address.text() + purpose;
  Fd listener(socket(address.family(), kStream, 0), action);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.get(), address.get(), address.size()) != 0 ||
      listen(listener.get(), std::numeric_limits<int>::max()) != 0) {
    fail_errno(action);
  }
  return listener;
}

SocketAddress address_on_this_host(const std::string& token) {
  return SocketAddress::abstract("ddpffi-" + token);
}

Fd listen_on_this_host(const std::string& token) {
  try {
    return listen_at(address_on_this_host(token));
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_SYSTEM || error.fields().error_number == EMFILE) throw;
    return {};
  }
}

Fd accept_from(const Fd& listener) {
  // accept() fails for want of a descriptor even when nobody is waiting.
  if (!await_socket(listener, POLLIN, Millis(0))) return {};
  const int accepted = accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (accepted < 0 && spares_listener(errno)) return {};
  Fd socket(accepted, "accept a connection");
  if (socket_option<int>(socket, SO_DOMAIN) != AF_UNIX) {
    tune_tcp(socket);
  } else if (!is_same_user(socket)) {
    return {};
  }
  return socket;
}

Fd start_connecting(const SocketAddress& address) {
  const std::string action = "open a socket to " + address.text();
  const int created = socket(address.family(), kStream, 0);
  if (created < 0 && errno == EAFNOSUPPORT) return {};
  Fd connection(created, action);
  const bool is_unix = address.family() == AF_UNIX;
  if (!is_unix) tune_tcp(connection);
  // The port that we are given may be the one that a server is about to ask for.
  set_option(connection, SOL_SOCKET, SO_REUSEADDR, 1);
  int status = connect(connection.get(), address.get(), address.size()) == 0 ? 0 : errno;
  if (status == 0 && is_unix && !is_same_user(connection)) status = EACCES;
  if (status == 0 || status == EINPROGRESS) return connection;
  connection = Fd();
  errno = status;
  return {};
}

Fd try_connect(const SocketAddress& address, const GivesUp& gives_up, std::string& problem) {
  Fd connection = start_connecting(address);
  int status = connection ? 0 : errno;
  while (status == 0 && !await_socket(connection, POLLOUT, kPollInterval)) {
    if (gives_up()) status = ETIMEDOUT;
  }
  if (status == 0) status = socket_error(connection);
  // With no server there yet, TCP may connect the socket to itself.
  if (status == 0 && address.family() != AF_UNIX &&
      SocketAddress::bound_to(connection).text() == address.text()) {
    set_option(connection, SOL_SOCKET, SO_LINGER, linger{1, 0});
    status = ECONNREFUSED;
  }
  if (status == 0) return connection;
  problem = describe_errno(status);
  return {};
}

int socket_error(const Fd& socket) { return socket_option<int>(socket, SO_ERROR); }

bool await_socket(const Fd& socket, int events, Millis longest) {
  pollfd polled{socket.get(), static_cast<int16_t>(events), 0};
  return poll(&polled, 1, static_cast<int>(longest.count())) > 0;
}

}  // namespace ddpffi
