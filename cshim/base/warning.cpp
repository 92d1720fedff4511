#include "base/warning.h"

#include <cstdio>

namespace ddpffi {

using WarningSlot = ProcessWide<std::shared_ptr<WarningHandler>>;

void set_warning_handler(std::shared_ptr<WarningHandler> handler) {
  WarningSlot::lock()->swap(handler);
}

void warn(DdpWarningKind kind, const std::string& text) {
  const std::shared_ptr<WarningHandler> handler = *WarningSlot::lock();
  if (handler) return (*handler)(kind, text.c_str());
  // In one write, so that the lines of ranks do not mix.
  (void)std::fputs(("ddpffi: " + text + '\n').c_str(), stderr);
}

}  // namespace ddpffi
