// Carries out a valid CPU request on a transport, whatever its tensors' layouts.
#pragma once

#include "collective/request.h"

namespace ddpffi {

void run_collective(Transport& transport, Call& call, const Request& request);

// Every rank calls with bytes of any length, and gets everyone's.
std::vector<std::string> all_gather_bytes(Transport& transport, Call& call, std::string mine);

}  // namespace ddpffi
