// Tells this process's user from others: at the other end of a connection, and in the file system.
#pragma once

#include <sys/stat.h>

#include <string>

#include "base/fd.h"

namespace ddpffi {

enum class PeerUser : uint8_t {
  kSame,
  // Also a socket of this host that has been closed, since that has no owner any more.
  kOther,
  // The peer is on another host or in another network namespace, or the kernel will not say.
  kUnknown
};

// It sees the sockets of the network namespace in which it was made.
class SocketOwners {
 public:
  SocketOwners();

  // For a client's TCP socket, ask only after the server has answered: until it has accepted the
  // connection, its end has no owner.
  PeerUser peer_of(const Fd& socket) const;

 private:
  // Empty where sock_diag is missing or forbidden.
  Fd netlink_;
};

// Whether the file at `path` has the owner that a file made there by this process would have.
bool is_own_file(const struct stat& status, const std::string& path);
// Makes the missing folders of `path` for this user alone, and returns whether any were missing.
// Throws "cannot <action>: <errno>".
bool make_private_folders(const std::string& path, const std::string& action);

}  // namespace ddpffi
