// The address of an IPv4, IPv6 or Unix socket.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace ddpffi {

class SocketAddress {
 public:
  // An IPv4 or IPv6 address, or nothing if `host` is a name.
  static std::optional<SocketAddress> numeric(const std::string& host, int64_t port);
  // The same, but `host` must be an address.
  static SocketAddress literal(const std::string& host, int64_t port);
  // A Unix socket with no file, which goes when its process does.
  static SocketAddress abstract(const std::string& name);
  static SocketAddress bound_to(const Fd& socket);
  // Nothing if the connection has been reset.
  static std::optional<SocketAddress> peer_of(const Fd& socket);

  SocketAddress(const sockaddr* address, socklen_t size);

  int family() const { return storage_.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }

  int64_t port() const;
  // The numeric address. A Unix socket counts as loopback.
  std::string host() const;
  // "127.0.0.1:80", "[::1]:80" or "@name"
  std::string text() const;
  bool is_loopback() const { return host().starts_with("127.") || host() == "::1"; }
  bool is_wildcard() const { return host() == "0.0.0.0" || host() == "::"; }

 private:
  sockaddr_storage storage_{};
  socklen_t size_;
};

// The numeric addresses at the two ends of a connection. Each is empty if it is unknown.
struct Route {
  std::string local;
  std::string remote;
};

// Returns whether to stop waiting. It is called about ten times a second, and may throw.
using GivesUp = std::function<bool()>;

// Looks up only what is neither numeric nor "localhost". If it finds nothing, `problem` says why.
std::vector<SocketAddress> resolve(const std::string& host, int64_t port, const GivesUp& gives_up,
                                   std::string& problem);

// "::1" for "[::1]". Refuses what cannot be a host.
std::string bare_host(const std::string& host);
// AF_INET or AF_INET6, for a numeric address.
int family_of(const std::string& address);
std::string host_and_port(const std::string& host, int64_t port);

}  // namespace ddpffi
