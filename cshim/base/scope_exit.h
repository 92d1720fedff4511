// Runs an action when its scope ends, however that happens.
#pragma once

#include <utility>

namespace ddpffi {

template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { action_(); }  // NOLINT(bugprone-exception-escape): an action must not throw

 private:
  Action action_;
};

}  // namespace ddpffi
