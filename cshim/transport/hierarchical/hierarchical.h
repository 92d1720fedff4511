// Collectives on several hosts: shared memory inside each, and the network between their leaders.
#pragma once

#include "transport/transport.h"

namespace ddpffi {

// Every rank calls. Returns null on all of them if the ranks of some host cannot share memory.
std::unique_ptr<Transport> create_hierarchical_transport(const Team& team, WaitContext& waiter);

}  // namespace ddpffi
