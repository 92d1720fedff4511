// Our stores as c10d's, and c10d's as ours.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "store/store.h"

namespace ddpffi {

// Its waits are ours, and throw our errors. It starts with the store's timeout and keeps its own.
c10::intrusive_ptr<c10d::Store> as_c10d_store(std::shared_ptr<Store> store);

// Waits for keys are ours. A single call into `store` lasts as long as c10d lets it.
std::shared_ptr<Store> from_c10d_store(c10::intrusive_ptr<c10d::Store> store);

}  // namespace ddpffi
