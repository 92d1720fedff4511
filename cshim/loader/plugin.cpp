#include "loader/plugin.h"

#include <dlfcn.h>

#include "base/error.h"

namespace ddpffi {

std::string own_plugin_path(const char* name) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&own_plugin_path), &library);
  const std::string path = library.dli_fname;
  return concat(path.substr(0, path.rfind('/') + 1), "libddpffi-", name, ".so");
}

// The private symbols are versioned by a hash of the sources, so the loader itself refuses a
// plug-in from other sources, before any of its code runs.
const void* start_plugin(const char* name, const std::string& path, const char* advice) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const start = library != nullptr ? dlsym(library, "ddpffi_start_plugin") : nullptr;
  if (start == nullptr) {
    fail(DDP_ERROR_UNSUPPORTED, "cannot load the ", name, " plug-in ", path, " (", dlerror(),
         "): it must be built from the same sources as this libddpffi, ", advice);
  }
  return reinterpret_cast<const void* (*)()>(start)();
}

bool is_torch_loaded() {
  void* const torch = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch != nullptr) dlclose(torch);
  return torch != nullptr;
}

}  // namespace ddpffi
