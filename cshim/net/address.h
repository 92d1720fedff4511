// The address of an IPv4, IPv6 or Unix socket.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace ddpffi {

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

struct Lookup {
  std::vector<SocketAddress> addresses;
  int status = 0;
};

// getaddrinfo, which blocks beyond interruption unless `flags` has AI_NUMERICHOST.
Lookup look_up(const std::string& host, int64_t port, int flags);

std::string host_and_port(const std::string& host, int64_t port);

}  // namespace ddpffi
