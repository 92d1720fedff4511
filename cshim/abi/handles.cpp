#include "abi/handles.h"

#include <unordered_map>

#include "base/process.h"

namespace ddpffi::abi {
namespace {

// Far from small integers and from real addresses, and aligned, as runtimes expect of a pointer.
constexpr uintptr_t kFirstHandle = uintptr_t{0x0ddf} << 48;
constexpr uintptr_t kHandleStep = 16;

struct Entry {
  const char* kind;
  std::shared_ptr<void> object;
};

struct Table {
  std::unordered_map<uintptr_t, Entry> entries;
  uintptr_t next = kFirstHandle;
  // Lower handles were made before a fork. Their objects stay in the table, untouched.
  uintptr_t first_own = kFirstHandle;

  void after_fork() { first_own = next; }
};

}  // namespace

void* insert_handle(const char* kind, std::shared_ptr<void> object) {
  auto table = ProcessWide<Table>::lock();
  const uintptr_t handle = table->next;
  table->entries.emplace(handle, Entry{kind, std::move(object)});
  table->next += kHandleStep;
  return reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr): never dereferenced
}

std::shared_ptr<void> find_handle(const char* kind, const void* handle, HandleUse use) {
  require(handle != nullptr, "the ", kind, " handle is NULL");
  const auto number = reinterpret_cast<uintptr_t>(handle);
  auto table = ProcessWide<Table>::lock();
  require(number >= kFirstHandle && number < table->next && number % kHandleStep == 0, "the ", kind,
          " handle is not one that ddpffi gave out");
  if (number < table->first_own && use != HandleUse::kConstants) {
    fail(DDP_ERROR_CLOSED, "the ", kind, " belongs to the process that this one was forked from");
  }
  const auto found = table->entries.find(number);
  if (found == table->entries.end()) fail(DDP_ERROR_CLOSED, "the ", kind, " is closed");
  require(found->second.kind == kind, "wrong kind of handle: expected ", kind, ", got ",
          found->second.kind);
  if (use != HandleUse::kRemove) return found->second.object;
  std::shared_ptr<void> object = std::move(found->second.object);
  table->entries.erase(found);
  return object;
}

}  // namespace ddpffi::abi
