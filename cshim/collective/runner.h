// Carries out a valid CPU request on a transport, whatever its tensors' layouts.
#pragma once

#include "collective/request.h"

namespace ddpffi {

void run_collective(Transport& transport, Call& call, const Request& request);

}  // namespace ddpffi
