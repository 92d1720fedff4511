// Stream sockets, for stores and links alike. None of them blocks.
#pragma once

#include "base/waiting.h"
#include "net/address.h"

namespace ddpffi {

// DDPFFI_HOST_TIMEOUT: how long a host may be silent before it counts as gone.
Millis host_timeout();
// How long a new connection may go unanswered. It is shorter, so that a firewall is noticed soon.
Millis connect_timeout();

// `purpose` completes "cannot listen on <address>".
Fd listen_at(const SocketAddress& address, const std::string& purpose = "");
// A Unix socket with no file, named after a token. Empty where those are forbidden.
Fd listen_on_this_host(const std::string& token);
SocketAddress address_on_this_host(const std::string& token);
// Empty if no connection is pending, or if it is another user's connection to a Unix socket.
Fd accept_from(const Fd& listener);

// The socket is connected once it is writable. Empty, with errno set, if that cannot happen.
// EAGAIN means that a Unix socket's backlog is full, and that a later try may succeed.
Fd start_connecting(const SocketAddress& address);
// Gives no socket, and says why in `problem`, if nobody accepts.
Fd try_connect(const SocketAddress& address, const GivesUp& gives_up, std::string& problem);

// Whether the host at the other end of a TCP socket, opened at that time, has left it
// unanswered for too long. Ask now and then: the kernel by itself notices only on an idle socket.
// A process that is stopped is not silent, since its host answers for it.
bool is_host_silent(const Fd& socket, RunningTime opened);
// Whether a firewall can make a connect fail with that errno.
bool may_be_blocked(int error_number);
// "cannot be reached at 10.0.0.2:4000 (Connection timed out)", and the likely causes.
std::string describe_unreachable(const SocketAddress& address, int error_number);

// The shortest round trip that a TCP socket has seen, or 0 if it is not known.
std::chrono::microseconds least_round_trip(const Fd& socket);
// The errno that ended a connection, or 0.
int socket_error(const Fd& socket);
// Whether one of poll()'s `events`, or an error, came within `longest`.
bool await_socket(const Fd& socket, int events, Millis longest);

}  // namespace ddpffi
