// Reading the arguments of a collective.
#pragma once

#include "abi/boundary.h"
#include "group/group.h"

namespace ddpffi::abi {

// If `read` throws, the peers are told so, and do not wait for a call that will never come.
template <class Read>
auto or_refuse(Group& group, const Read& read) {
  try {
    return read();
  } catch (...) {
    group.refuse(current_error().what());
    throw;
  }
}

}  // namespace ddpffi::abi
