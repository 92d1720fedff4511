// Where a store's server is: hosts, socket addresses, listening and connecting.
#pragma once

#include <sys/socket.h>

#include "base/fd.h"
#include "store/backend.h"

namespace ddpffi::tcp {

class SocketAddress {
 public:
  // An IPv4 or IPv6 address, or nothing if `host` is a name.
  static std::optional<SocketAddress> numeric(const std::string& host, int64_t port);
  // A Unix socket with no file, which goes when its process does.
  static SocketAddress abstract(const std::string& name);
  static SocketAddress bound_to(const Fd& socket);

  SocketAddress(const sockaddr* address, socklen_t size);

  int family() const { return storage_.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }

  int64_t port() const;
  // Numeric. A Unix socket counts as loopback.
  std::string host() const;
  // "127.0.0.1:80", "[::1]:80" or "@name"
  std::string text() const;
  bool is_loopback() const;
  bool is_wildcard() const;

 private:
  sockaddr_storage storage_{};
  socklen_t size_;
};

// "::1" for "[::1]". Refuses what cannot be a host.
std::string bare_host(const std::string& host);
std::string host_and_port(const std::string& host, int64_t port);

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
