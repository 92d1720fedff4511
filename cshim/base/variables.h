// Reads environment variables. On a library thread, see read_or_recall.
#pragma once

#include <cstdlib>
#include <optional>

#include "base/text.h"

namespace ddpffi {

// A blank variable counts as unset, as an empty one does for torch.distributed.
inline std::optional<std::string> untrimmed_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || trimmed(value).empty()) return std::nullopt;
  return value;
}

// The same, without the spaces and line ends around the value.
inline std::optional<std::string> variable(const std::string& name) {
  const std::optional<std::string> value = untrimmed_variable(name);
  return value ? std::optional<std::string>(trimmed(*value)) : std::nullopt;
}

}  // namespace ddpffi
