// The small collectives by which the ranks of a reducer agree, and what their failures mean.
#pragma once

#include "group/small_calls.h"

namespace ddpffi {

inline constexpr const char* kSyncLabel = "DDP's sync of gradients";

// An all-reduce that skips the comparison of calls, so the ranks must have compared their models.
template <class T>
void combine(Group& group, std::vector<T>& items, Dtype dtype, DdpReduceOp op) {
  const int64_t count = std::ssize(items);
  Request request(Op::kAllReduce);
  request.outputs.push_back(plain_tensor(items.data(), dtype, {&count, 1}));
  request.reduce_op = op;
  request.label = kSyncLabel;
  request.agreed = true;
  group.run(request);
}

// An error that the peers know of, so that the ranks are still in step.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

// Runs local work. If that throws, the peers' next collective, which must be compared, fails too.
template <class Body>
auto refusing_on_error(Group& group, const Body& body) {
  try {
    return group.or_refuse(body);
  } catch (...) {
    throw SharedError(current_error());
  }
}

// Runs a series of collectives. An unshared error fails the group, or the peers would wait for us.
template <class Body>
auto failing_on_error(Group& group, const Body& body) {
  try {
    return body();
  } catch (const SharedError&) {
    throw;
  } catch (...) {
    const Error error = current_error();
    throw error.code() == DDP_ERROR_MISMATCH ? error : group.fail(error);
  }
}

}  // namespace ddpffi
