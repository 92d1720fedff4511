#include "work/work.h"

#include "abi/boundary.h"
#include "group/group.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* Work_wait(DdpWork* work, int64_t timeout_ms) {
  return guard([&] { lookup(work)->wait(timeout_or(timeout_ms, kForever)); });
}

DdpError* Work_wait_for(DdpWork* work, int64_t timeout_ms, int32_t* completed) {
  return returning(completed, "completed", [&] {
    return lookup(work)->wait_for(timeout_or(timeout_ms, Millis(0))) ? 1 : 0;
  });
}

DdpError* Work_progress(DdpWork* work, int32_t* completed) {
  return returning(completed, "completed", [&] { return lookup(work)->progress() ? 1 : 0; });
}

DdpError* Work_is_completed(DdpWork* work, int32_t* completed) {
  return guard([&] { required(completed, "completed") = lookup(work)->is_completed() ? 1 : 0; });
}

DdpError* Work_source_rank(DdpWork* work, int64_t* rank) {
  return guard([&] { required(rank, "rank") = lookup(work)->sender(); });
}

DdpError* Work_on_completion(DdpWork* work, DdpWorkCallback callback, void* user_data,
                             DdpRelease release) {
  return guard([&] {
    const auto found = lookup(work);
    require(callback != nullptr, "callback is NULL");
    const auto registered =
        std::make_shared<RuntimeCallback<DdpWorkCallback>>(callback, user_data, release);
    found->deliver_outcome_to(
        [registered](const Error* error) { (*registered)(LentError(error).get()); });
  });
}

DdpError* Work_Free(DdpWork* work) {
  return guard([&] { take(work)->drop(); });
}

DdpError* Work_FreeAndRelease(DdpWork* work, void* user_data, DdpRelease release) {
  return guard([&] {
    lookup(work)->on_completion([=](const Error*) {
      if (release != nullptr) release(user_data);
    });
    take(work)->drop();
  });
}

DdpError* PG_completion_fd(DdpGroup* group, int32_t* fd) {
  return returning(fd, "fd", [&] { return lookup(group)->completions().descriptor(); });
}

DdpError* PG_watch_work(DdpGroup* group, DdpWork* work) {
  return guard([&] { lookup(group)->completions().add(*lookup(work), work); });
}

DdpError* PG_collect_work(DdpGroup* group, DdpWork** ended) {
  return returning(ended, "ended", [&] { return lookup(group)->completions().collect(); });
}
