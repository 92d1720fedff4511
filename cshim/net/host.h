// This process's place on the network.
#pragma once

#include "net/address.h"

namespace ddpffi {

// Changes when the host boots, and is the same in all its containers. Empty if unknown.
std::string boot_id();
std::string host_name();
// Two processes in which it is equal share a loopback interface. It includes the host's addresses,
// because machines that were cloned from one snapshot have everything else in common.
std::string network_identity();
// The part of a network_identity() that stays the same when an address comes or goes.
std::string_view without_addresses(std::string_view identity);
// Equal in two processes of one host if a process id means the same to both. Empty if unknown.
std::string pid_space_identity();

// The wildcard address, for IPv6 and IPv4 together where the machine has both.
SocketAddress every_interface(int64_t port);
// The route to the first of the addresses that this machine has one to. It sends nothing.
Route route_toward(const std::vector<SocketAddress>& destinations);

// An address of this host.
struct Interface {
  bool has_in_subnet(const std::string& other_address) const;

  std::string name;
  std::string address;
  std::string netmask;
  bool has_carrier = false;
};

bool is_own_address(const std::string& address);
// The first name in GLOO_SOCKET_IFNAME, or an empty one.
std::string chosen_interface();
// The addresses at which other hosts may reach this one, of the chosen interface if there is one.
// The most likely come first: `preferred`, then those of the default route.
std::vector<Interface> outside_interfaces(const std::string& preferred);

}  // namespace ddpffi
