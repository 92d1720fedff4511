#include "monitor/thread_wait.h"

#include <algorithm>

namespace ddpffi {
namespace {

struct ThreadWaits {
  std::vector<const ThreadWait::Entry*> entries;

  void after_fork() { entries.clear(); }
};

}  // namespace

ThreadWait::ThreadWait(Kind kind, Millis timeout, int64_t ranks) : entry_{kind, timeout, ranks} {
  ProcessWide<ThreadWaits>::lock()->entries.push_back(&entry_);
}

ThreadWait::~ThreadWait() { std::erase(ProcessWide<ThreadWaits>::lock()->entries, &entry_); }

std::vector<ThreadWait::Entry> ThreadWait::all() {
  auto waits = ProcessWide<ThreadWaits>::lock();
  std::vector<Entry> copies;
  copies.reserve(waits->entries.size());
  for (const Entry* entry : waits->entries) copies.push_back(*entry);
  return copies;
}

bool ThreadWait::runtime_awaits_collective() {
  return std::ranges::any_of(
      all(), [](const Entry& entry) { return entry.kind == kCollective && entry.is_runtimes; });
}

}  // namespace ddpffi
