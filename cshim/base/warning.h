// Tells the user of something that is no error.
#pragma once

#include <memory>
#include <string>

#include "base/host_callback.h"

namespace ddpffi {

using WarningHandler = HostCallback<DdpWarningHandler>;

// Null restores the default, which is one line on stderr.
void set_warning_handler(std::shared_ptr<WarningHandler> handler);

// From any thread. The host may call back into the library from its handler, so hold no lock that
// such a call needs.
void warn(DdpWarningKind kind, const std::string& text);

}  // namespace ddpffi
