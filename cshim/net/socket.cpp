#include "net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "base/poll.h"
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

// A host that vanishes sends nothing, which these probes notice on an idle connection.
// TCP_USER_TIMEOUT would cover the others too, but it also ends a connection to a live host whose
// process is stopped, once that has let its buffer fill.
void tune_tcp(const Fd& socket) {
  const auto seconds =
      static_cast<int>(std::chrono::ceil<std::chrono::seconds>(host_timeout()).count());
  const int idle = std::max(1, seconds / 3);
  const int interval = std::max(1, seconds / 6);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT,
             std::max(1, (seconds - idle + interval - 1) / interval));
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

Millis connect_timeout() {
  const Millis timeout = host_timeout();
  return std::max(timeout / 3, std::min(timeout, Millis(3000)));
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
  Fd connection;
  int status = 0;
  poll_until(kForever, [&] {
    connection = start_connecting(address);
    status = connection ? 0 : errno;
    return status != EAGAIN || gives_up();
  });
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

namespace {

// Many a libc's tcp_info ends before these fields, which kernels fill in from 5.4 on.
struct TcpInfo : tcp_info {
  uint32_t least_round_trip = 0;
  uint32_t peers_window = 1;
};

std::optional<TcpInfo> tcp_info_of(const Fd& socket) {
  constexpr size_t kLeastRoundTripIndex = 37;
  constexpr size_t kPeersWindowIndex = 57;
  std::array<uint32_t, 128> words{};
  words[kPeersWindowIndex] = 1;
  socklen_t size = sizeof words;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, words.data(), &size) != 0) return {};
  tcp_info known{};
  std::memcpy(&known, words.data(), sizeof known);
  return TcpInfo{known, words[kLeastRoundTripIndex], words[kPeersWindowIndex]};
}

}  // namespace

Micros least_round_trip(const Fd& socket) {
  const std::optional<TcpInfo> info = tcp_info_of(socket);
  return Micros(info && info->least_round_trip != UINT32_MAX ? info->least_round_trip : 0);
}

bool is_host_silent(const Fd& socket, RunningTime opened) {
  const std::optional<TcpInfo> found = tcp_info_of(socket);
  if (!found) return false;
  const TcpInfo& info = *found;
  if (info.tcpi_state == TCP_SYN_SENT) return running_time() - opened > connect_timeout();
  // A host with a full buffer is probed ever more seldom, so its silence counts only once a probe
  // has gone unanswered until the next.
  const bool owes_answer =
      info.tcpi_probes > 1 || (info.tcpi_retransmits > 0 && info.peers_window > 0);
  return owes_answer &&
         Millis(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)) >= host_timeout();
}

bool may_be_blocked(int error_number) {
  return error_number == ETIMEDOUT || error_number == EHOSTUNREACH || error_number == ECONNREFUSED;
}

std::string describe_unreachable(const SocketAddress& address, int error_number) {
  return concat(
      "cannot be reached at ", address.text(), " (", describe_errno(error_number), ')',
      may_be_blocked(error_number) ? ": if its host is up, a firewall may block that port" : "");
}

int socket_error(const Fd& socket) { return socket_option<int>(socket, SO_ERROR); }

bool await_socket(const Fd& socket, int events, Millis longest) {
  pollfd polled{socket.get(), static_cast<int16_t>(events), 0};
  return poll(&polled, 1, static_cast<int>(longest.count())) > 0;
}

}  // namespace ddpffi
