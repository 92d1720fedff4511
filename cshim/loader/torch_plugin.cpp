#include "loader/torch_plugin.h"

#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "loader/plugin.h"

namespace ddpffi {
namespace {

using Locator = std::function<std::string(const char*)>;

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
    path = own_plugin_path("torch");
    if (access(path.c_str(), F_OK) != 0) return nullptr;
  }
  return loaded_torch_plugin = static_cast<const TorchPlugin*>(start_plugin(
             "torch", path,
             "for the torch that the program loads, and be able to find that torch's libraries; "
             "`ddpffi config --library` names a library with a matching plug-in beside it"));
}

void load_plugin_if_torch_is_loaded() {
  if (loaded_torch_plugin == nullptr && is_torch_loaded()) find_torch_plugin();
}

const TorchPlugin& load_torch_plugin(const char* user) {
  if (const TorchPlugin* plugin = find_torch_plugin()) return *plugin;
  fail(DDP_ERROR_UNSUPPORTED, user, " needs the torch plug-in, but there is no ",
       own_plugin_path("torch"),
       ": a Python program needs `pip install torch`; any other needs the library that "
       "`ddpffi config --library` names, or a meson build with -Dtorch_dir, and must be shipped "
       "with the plug-in beside libddpffi.so.1");
}

}  // namespace ddpffi
