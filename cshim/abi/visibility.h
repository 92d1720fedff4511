// The build puts this before every source file, so that only the header's functions are visible.
#pragma once

#pragma GCC visibility push(default)
#include "ddpffi.h"
#pragma GCC visibility pop
