// For the virtual functions of torch's that only some releases have.
#pragma once

#include <torch/version.h>

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
#define DDPFFI_OVERRIDE_SINCE_2_14 override
#else
#define DDPFFI_OVERRIDE_SINCE_2_14
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define DDPFFI_OVERRIDE_SINCE_2_16 override
#else
#define DDPFFI_OVERRIDE_SINCE_2_16
#endif
