// This process's place on the network, and the sockets that links are made of.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace ddpffi {

// Equal in two processes if they share a loopback interface.
std::string network_identity();
// Equal in two processes if a process id means the same to both. Empty if unknown.
std::string pid_space_identity();

bool is_loopback(const std::string& address);
// The numeric address at which other hosts should reach us: that of GLOO_SOCKET_IFNAME, else
// `own_hint`, else the one on the route to a peer's hint, else any interface's.
std::string reachable_address(const std::string& own_hint,
                              const std::vector<std::string>& peer_hints);

// A place to connect to: an abstract Unix socket if `port` is 0, else TCP.
struct Endpoint {
  std::string address;
  int64_t port = 0;
};

struct Listening {
  Fd socket;
  Endpoint endpoint;
};

// An abstract name leaves no file behind, however the process ends.
Listening listen_unix();
Listening listen_tcp(const std::string& address);

// All sockets are non-blocking. This one is connected once it is writable without an error.
Fd start_connecting(const Endpoint& endpoint);
// Empty if nobody is waiting, or if it was another user at a Unix socket.
Fd accept_connection(const Listening& listening);

}  // namespace ddpffi
