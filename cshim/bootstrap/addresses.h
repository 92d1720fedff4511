// Chooses the address at which each host listens for the others.
//
// All choose one family, because Gloo cannot mix them. The connections to the store are the best
// evidence: both ends of one are known to work. Without any, the hosts look for a common subnet.
// An address that two hosts have, such as that of a bridge for containers, reaches neither.
#pragma once

#include "links/topology.h"
#include "net/host.h"

namespace ddpffi {

class AddressChoice {
 public:
  explicit AddressChoice(Route to_store);

  AddressOffer offer() const;
  // `topology` holds all ranks' offers.
  std::string choose(const Topology& topology, int64_t rank) const;

 private:
  const Route to_store_;
  const std::vector<Interface> interfaces_;
};

}  // namespace ddpffi
