// Shared memory that the program holds as a tensor must behave like its own: nobody else may write
// to it once a call has failed, and a forked child gets a copy.
#pragma once

#include <memory>

#include "tensor/bytes.h"

namespace ddpffi {

// Replaces the pages that hold `bytes` by a private copy at the same address, if memory allows.
void make_private(Bytes bytes) noexcept;

// `part` is whole pages, which `owner` keeps mapped. The result points to them and holds `owner`.
// While it exists, a fork gives the child a private copy.
std::shared_ptr<std::byte> copy_on_fork(Bytes part, std::shared_ptr<void> owner);

}  // namespace ddpffi
