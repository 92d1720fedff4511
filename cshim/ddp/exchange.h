// The small collectives by which the ranks of a reducer agree, and what their failures mean.
#pragma once

#include "group/group.h"

namespace ddpffi {

inline constexpr const char* kSyncLabel = "DDP's sync of gradients";

template <class T>
Tensor as_bytes(std::span<T> items) {
  const auto size = static_cast<int64_t>(items.size_bytes());
  return plain_tensor(items.data(), DDP_UINT8, {&size, 1});
}

template <class T>
std::vector<T> all_gather(Group& group, T mine, const char* label) {
  std::vector<T> all(group.size());
  Request request(Op::kAllGatherIntoTensor);
  request.outputs.push_back(as_bytes(std::span(all)));
  request.inputs.push_back(as_bytes(std::span(&mine, 1)));
  request.label = label;
  group.run(request);
  return all;
}

inline void barrier(Group& group, const char* label) {
  Request request(Op::kBarrier);
  request.label = label;
  group.run(request);
}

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
