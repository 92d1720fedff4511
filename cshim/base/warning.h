// Tells the user of a problem that is not an error.
#pragma once

#include <memory>
#include <string>

#include "base/process.h"

namespace ddpffi {

using WarningHandler = RuntimeCallback<DdpWarningHandler>;

// Null restores the default, which is one line on stderr.
void set_warning_handler(std::shared_ptr<WarningHandler> handler);

// Any thread may call. The runtime may call back into the library from its handler, so hold no lock
// that such a call needs.
void warn(DdpWarningKind kind, const std::string& text);

}  // namespace ddpffi
