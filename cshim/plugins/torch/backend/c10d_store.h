// Wraps a c10d store in our Store interface.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "store/store.h"

namespace ddpffi {

// We do the waiting for keys, but a single call into `store` lasts as long as c10d lets it.
std::shared_ptr<Store> from_c10d_store(c10::intrusive_ptr<c10d::Store> store);

}  // namespace ddpffi
