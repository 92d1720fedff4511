#include "base/torch_plugin.h"

#include <dlfcn.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"

namespace ddpffi {
namespace {

using Locator = std::function<std::string(const char*)>;

std::string path_in_own_folder() {
  Dl_info library{};
  dladdr(&loaded_torch_plugin, &library);
  const std::string path = library.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + "libddpffi-torch.so";
}

}  // namespace

std::atomic<const TorchPlugin*> loaded_torch_plugin{nullptr};
std::atomic<Cuda*> provided_cuda{nullptr};

void set_plugin_locator(std::function<std::string(const char*)> locate) {
  // The old one is destroyed after the lock has been released.
  ProcessWide<Locator>::lock()->swap(locate);
}

// It needs no lock: threads that race here load the same file, and get the same table.
const TorchPlugin* find_torch_plugin() {
  if (const TorchPlugin* loaded = loaded_torch_plugin) return loaded;
  const Locator locate = *ProcessWide<Locator>::lock();
  std::string path = locate ? locate("torch") : "";
  if (path.empty()) {
    path = path_in_own_folder();
    if (access(path.c_str(), F_OK) != 0) return nullptr;
  }
  // The private symbols are versioned by a hash of the sources, so the loader itself refuses a
  // plug-in from other sources, before any of its code runs.
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const start = library != nullptr ? dlsym(library, "ddpffi_start_plugin") : nullptr;
  if (start == nullptr) {
    fail(DDP_ERROR_UNSUPPORTED, "cannot load the torch plug-in ", path, " (", dlerror(),
         "): it must be built from the same sources as this libddpffi, for the torch that the "
         "program loads, and be able to find that torch's libraries; `ddpffi config --library` "
         "names a library with a matching plug-in beside it");
  }
  return loaded_torch_plugin = reinterpret_cast<const TorchPlugin* (*)()>(start)();
}

void load_plugin_if_torch_is_loaded() {
  if (loaded_torch_plugin != nullptr) return;
  if (void* const torch = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)) {
    dlclose(torch);
    find_torch_plugin();
  }
}

const TorchPlugin& load_torch_plugin(const char* user) {
  if (const TorchPlugin* plugin = find_torch_plugin()) return *plugin;
  fail(DDP_ERROR_UNSUPPORTED, user, " needs the torch plug-in, but there is no ",
       path_in_own_folder(),
       ": a Python program needs `pip install torch`; any other needs the library that "
       "`ddpffi config --library` names, or a meson build with -Dtorch_dir, and must be shipped "
       "with the plug-in beside libddpffi.so.1");
}

}  // namespace ddpffi
