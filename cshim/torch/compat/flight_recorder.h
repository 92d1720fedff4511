// Who writes to torch's flight recorder.
#pragma once

#include <torch/version.h>

namespace ddpffi {

inline constexpr bool kTorchRecordsEveryBackend =
    TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16;

}  // namespace ddpffi
