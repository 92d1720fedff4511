// Checked handles: numbers that are never used twice, looked up in one table.
#pragma once

#include <memory>
#include <string>

#include "base/error.h"

namespace ddpffi {
class Group;
class Store;
class Work;
class Reducer;
class GradBucket;
class OwnedTensor;
}  // namespace ddpffi

namespace ddpffi::abi {

class JobWithHandles;
struct LentState;

// Each handle type's object, and its name in messages.
template <class Handle>
struct Kind;

#define DDPFFI_HANDLE_KIND(Handle, ObjectType, noun) \
  template <>                                        \
  struct Kind<Handle> {                              \
    using Object = ObjectType;                       \
    static constexpr char kName[] = noun;            \
  }
DDPFFI_HANDLE_KIND(DdpError, Error, "error");
DDPFFI_HANDLE_KIND(DdpBytes, std::string, "bytes");
DDPFFI_HANDLE_KIND(DdpStore, Store, "store");
DDPFFI_HANDLE_KIND(DdpGroup, Group, "process group");
DDPFFI_HANDLE_KIND(DdpWork, Work, "work");
DDPFFI_HANDLE_KIND(DdpOwnedTensor, OwnedTensor, "owned tensor");
DDPFFI_HANDLE_KIND(DdpReducer, Reducer, "DDP reducer");
DDPFFI_HANDLE_KIND(DdpGradBucket, GradBucket, "gradient bucket");
DDPFFI_HANDLE_KIND(DdpJob, JobWithHandles, "job");
DDPFFI_HANDLE_KIND(DdpJobState, LentState, "job state");
#undef DDPFFI_HANDLE_KIND

template <class Handle>
using ObjectOf = std::shared_ptr<typename Kind<Handle>::Object>;

void* insert_handle(const char* kind, std::shared_ptr<void> object);
enum class HandleUse : uint8_t { kAny, kRemove, kConstants };
std::shared_ptr<void> find_handle(const char* kind, const void* handle, HandleUse use);

template <class Handle>
Handle* new_handle(ObjectOf<Handle> object) {
  return static_cast<Handle*>(insert_handle(Kind<Handle>::kName, std::move(object)));
}

// Throws unless the handle is live and of its type's kind.
template <class Handle>
ObjectOf<Handle> lookup(const Handle* handle) {
  return std::static_pointer_cast<typename Kind<Handle>::Object>(
      find_handle(Kind<Handle>::kName, handle, HandleUse::kAny));
}

// As lookup, but it also works in a forked child. Read only what never changes, and take no lock.
template <class Handle>
std::shared_ptr<const typename Kind<Handle>::Object> lookup_constants(const Handle* handle) {
  return std::static_pointer_cast<typename Kind<Handle>::Object>(
      find_handle(Kind<Handle>::kName, handle, HandleUse::kConstants));
}

// As lookup, and ends the handle. Calls that are still using the object keep it alive.
template <class Handle>
ObjectOf<Handle> take(const Handle* handle) {
  return std::static_pointer_cast<typename Kind<Handle>::Object>(
      find_handle(Kind<Handle>::kName, handle, HandleUse::kRemove));
}

}  // namespace ddpffi::abi
