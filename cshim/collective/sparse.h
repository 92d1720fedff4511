// All-reduce of a sparse COO tensor, on any transport.
#pragma once

#include "collective/request.h"

namespace ddpffi {

// Every rank gathers all entries and adds them up in rank order, so all get the same bits.
void all_reduce_sparse(Transport& transport, Call& call, const Request& request);

}  // namespace ddpffi
