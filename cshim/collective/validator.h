// Checks a request, as far as one rank can without asking the others.
#pragma once

#include "collective/request.h"

namespace ddpffi {

// Throws if the request is invalid.
void validate(const Request& request, int64_t rank, int64_t size);

}  // namespace ddpffi
