#include "group/work.h"

#include "abi/boundary.h"

using namespace ddpffi;
using namespace ddpffi::abi;

DdpError* Work_wait(DdpWork* work, int64_t timeout_ms) {
  return guard([&] { lookup(work)->wait(timeout_or(timeout_ms, kForever)); });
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
    const auto host = std::make_shared<HostCallback<DdpWorkCallback>>(callback, user_data, release);
    found->on_completion([host](const Error* error) { (*host)(LentError(error).get()); });
  });
}

DdpError* Work_Free(DdpWork* work) {
  return guard([&] { take(work); });
}
