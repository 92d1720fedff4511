// The collectives of the shm backend, as sequences of rounds on a Segment.
//
// A rank whose memory the peers can access directly says so in the first round. If only some ranks
// say so, all learn that in the same round, and start again with staging.
#pragma once

#include "transport/transport.h"

namespace ddpffi {

// Every rank calls. Null on all, with the reason, if memory cannot be shared.
std::unique_ptr<Transport> create_shm_transport(const Team& team, WaitContext& waiter,
                                                Text& why_not);

}  // namespace ddpffi
