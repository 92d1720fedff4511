// The plug-in links neither CUDA's runtime nor NCCL, so that it calls the same ones as torch does.
#pragma once

#include <dlfcn.h>

// That function of the libraries which torch has brought into the process, or null.
#define LOADED(name)                                                                          \
  ([] {                                                                                       \
    static auto* const found = reinterpret_cast<decltype(name)*>(dlsym(RTLD_DEFAULT, #name)); \
    return found;                                                                             \
  }())
