// All-reduce of a sparse COO tensor, on any transport.
#pragma once

#include "group/request.h"

namespace ddpffi {

// How many of a sparse tensor's dimensions its indices cover.
int64_t sparse_dimensions(const Tensor& tensor);

// Every rank gathers all entries and adds them up in rank order, so all get the same bits.
void all_reduce_sparse(Transport& transport, Call& call, const Request& request);

}  // namespace ddpffi
