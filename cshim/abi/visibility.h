// The build puts this before every source file.
#pragma once

// The header's functions stay visible in code that is compiled with hidden visibility.
#pragma GCC visibility push(default)
#include "ddpffi.h"
#pragma GCC visibility pop

// The private library exports its C++ names, and a program may have a namespace ddpffi of its own,
// whose symbols would take the place of ours.
#define ddpffi ddpffi_private  // NOLINT(readability-identifier-naming)
