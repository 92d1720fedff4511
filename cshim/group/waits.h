// What this process's threads wait for, and what its groups have pending.
#pragma once

#include "monitor/json.h"

namespace ddpffi {

// See ddpffi_describe_waits.
Json describe_waits();

}  // namespace ddpffi
