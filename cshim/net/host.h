// This process's place on the network.
#pragma once

#include "net/address.h"

namespace ddpffi {

// Changes when the host boots, and is the same in all its containers. Empty if unknown.
std::string boot_id();
std::string host_name();
// Equal in two processes if they share a loopback interface.
std::string network_identity();
// Equal in two processes if a process id means the same to both. Empty if unknown.
std::string pid_space_identity();

// The wildcard address, for IPv6 and IPv4 together where the machine has both.
SocketAddress every_interface(int64_t port);
// The address that this machine would send from, to the first given address that it has a route to.
std::optional<std::string> source_host_toward(const std::vector<SocketAddress>& destinations);
// The numeric address of GLOO_SOCKET_IFNAME, else `own_hint` unless it is loopback, else nothing.
std::string announced_address(const std::string& own_hint);
// Where other hosts should reach us: the announced address, else the one on the route to a peer's
// hint, else any interface's.
std::string reachable_address(const std::string& own_hint,
                              const std::vector<std::string>& peer_hints);

}  // namespace ddpffi
