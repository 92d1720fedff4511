#include "group/call_hook.h"

namespace ddpffi {
namespace {

struct CallHookSlot {
  std::shared_ptr<CallHook> hook;

  // A child's calls are not its parent's.
  static void after_fork() { has_call_hook = false; }
};

}  // namespace

std::atomic<bool> has_call_hook{false};

void set_call_hook(std::shared_ptr<CallHook> hook) {
  auto slot = ProcessWide<CallHookSlot>::lock();
  has_call_hook = hook != nullptr;
  slot->hook.swap(hook);
}

void run_call_hook(const char* name) {
  const std::shared_ptr<CallHook> hook = ProcessWide<CallHookSlot>::lock()->hook;
  if (hook) (*hook)(name);
}

}  // namespace ddpffi
