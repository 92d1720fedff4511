// The calls of c10d::Backend that torch has renamed, under their newer names.
#pragma once

namespace ddpffi {

template <class Backend, class... Arguments>
auto all_gather_single(Backend& backend, Arguments&&... arguments) {
  if constexpr (requires { backend.all_gather_single(arguments...); }) {
    return backend.all_gather_single(arguments...);
  } else {
    return backend._allgather_base(arguments...);
  }
}

template <class Backend, class... Arguments>
auto reduce_scatter_single(Backend& backend, Arguments&&... arguments) {
  if constexpr (requires { backend.reduce_scatter_single(arguments...); }) {
    return backend.reduce_scatter_single(arguments...);
  } else {
    return backend._reduce_scatter_base(arguments...);
  }
}

template <class Backend, class... Arguments>
auto all_to_all_single(Backend& backend, Arguments&&... arguments) {
  if constexpr (requires { backend.all_to_all_single(arguments...); }) {
    return backend.all_to_all_single(arguments...);
  } else {
    return backend.alltoall_base(arguments...);
  }
}

}  // namespace ddpffi
