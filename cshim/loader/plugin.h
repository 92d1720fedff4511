// Loads the library's plug-ins.
#pragma once

#include <string>

namespace ddpffi {

// "<the library's folder>/libddpffi-torch.so"
std::string own_plugin_path(const char* name);
// Loads a plug-in, and returns its table. `advice` ends the message of a failure.
const void* start_plugin(const char* name, const std::string& path, const char* advice);
// Whether the process has loaded torch's libraries.
bool is_torch_loaded();

}  // namespace ddpffi
