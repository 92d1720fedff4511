// Tells a test of each call that this process is about to make. See ddpffi_set_call_hook.
#pragma once

#include <atomic>
#include <memory>

#include "base/process.h"

namespace ddpffi {

using CallHook = RuntimeCallback<DdpCallHook>;

extern std::atomic<bool> has_call_hook;

void set_call_hook(std::shared_ptr<CallHook> hook);
[[gnu::cold]] void run_call_hook(const char* name);

// Call it once for each call, on the thread that makes it, before the peers can know of it.
inline void announce_call(const char* name) {
  if (has_call_hook.load(std::memory_order_relaxed)) run_call_hook(name);
}

}  // namespace ddpffi
