#include "abi/boundary.h"

using namespace ddpffi::abi;

DdpError* Bytes_view(const DdpBytes* bytes, DdpSlice* view) {
  return guard_without_torch([&] {
    const auto contents = lookup(bytes);
    required(view, "view") = {contents->data(), std::ssize(*contents)};
  });
}

DdpError* Bytes_Free(DdpBytes* bytes) {
  return guard_without_torch([&] { take(bytes); });
}
