#include "abi/boundary.h"

#include <algorithm>
#include <cstring>

#include "diagnostics/launcher_report.h"

namespace ddpffi::abi {

DdpError* export_current_error() noexcept {
  try {
    auto error = std::make_shared<Error>(current_error());
    report_error(*error);
    return new_handle<DdpError>(std::move(error));
  } catch (...) {
    // Out of memory even for this. Any pointer that is no live error still reads as a failure.
    static char no_handle;
    return reinterpret_cast<DdpError*>(&no_handle);
  }
}

void copy_options(void* known, size_t known_size, const void* given) {
  constexpr int64_t kLargestStruct = 4096;
  int64_t size = 0;
  std::memcpy(&size, given, sizeof size);
  // Any other size could end in the middle of a pointer.
  require(size >= 8 && size <= kLargestStruct && size % 8 == 0,
          "struct_size must be the sizeof the options struct, but is ", size);
  const std::span bytes(static_cast<const char*>(given), static_cast<size_t>(size));
  const size_t shared = std::min(bytes.size(), known_size);
  if (std::ranges::any_of(bytes.subspan(shared), [](char byte) { return byte != 0; })) {
    fail(DDP_ERROR_UNSUPPORTED, "the options set a field that is newer than this library");
  }
  std::memcpy(known, given, shared);
}

}  // namespace ddpffi::abi
