// Where a store's server is: hosts, listening and connecting.
#pragma once

#include "net/address.h"
#include "store/backend.h"

namespace ddpffi::tcp {

// "::1" for "[::1]". Refuses what cannot be a host.
std::string bare_host(const std::string& host);

// Looks up only what is neither numeric nor "localhost". If it finds nothing, `problem` says why.
std::vector<SocketAddress> resolve(const std::string& host, int64_t port, StoreCall& call,
                                   std::string& problem);
// The wildcard address, for IPv6 and IPv4 together where the machine has both.
SocketAddress every_interface(int64_t port);
// The address that this machine would send from. Sends nothing.
std::optional<std::string> source_host_toward(const std::string& host, int64_t port,
                                              StoreCall& call);

// These sockets do not block.
Fd listen_at(const SocketAddress& address);
// Gives no socket, and says why in `problem`, if nobody accepts within `patience`.
Fd try_connect(const SocketAddress& address, Millis patience, StoreCall& call,
               std::string& problem);
// Readies a new connection. False for another user's process on a Unix socket.
bool admit_peer(const Fd& socket);
// Whether one of poll()'s `events`, or an error, came within `longest`.
bool await_socket(const Fd& socket, int events, Millis longest);

}  // namespace ddpffi::tcp
