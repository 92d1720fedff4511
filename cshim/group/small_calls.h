// Collectives on a few bytes, by which the library's own ranks agree. `label` must be a literal.
// For `patience`, see WaitContext::be_patient.
#pragma once

#include "group/byte_calls.h"

namespace ddpffi {

template <class T>
Tensor as_bytes(std::span<T> items) {
  const auto size = static_cast<int64_t>(items.size_bytes());
  return plain_tensor(items.data(), DDP_UINT8, {&size, 1});
}

template <class T>
std::vector<T> all_gather(Group& group, T mine, const char* label, Millis patience = {}) {
  std::vector<T> all(group.size());
  Request request(Op::kAllGatherIntoTensor);
  request.outputs.push_back(as_bytes(std::span(all)));
  request.inputs.push_back(as_bytes(std::span(&mine, 1)));
  request.label = label;
  request.patience = patience;
  group.run(request);
  return all;
}

inline void barrier(Group& group, const char* label, Millis patience = {}) {
  Request request(Op::kBarrier);
  request.label = label;
  request.patience = patience;
  group.run(request);
}

// These two are for a message of any length, as base/wire.h defines it.
template <class T>
std::vector<T> all_gather_messages(Group& group, const T& mine) {
  std::vector<T> all;
  for (const std::string& bytes : ValueCall(group, {}).all_gather(encode(mine))) {
    all.push_back(decode<T>(bytes));
  }
  return all;
}

template <class T>
T broadcast_message(Group& group, const T& message, int64_t root) {
  const std::string bytes = group.rank() == root ? encode(message) : "";
  const std::string_view view = bytes;
  const Values received = ValueCall(group, {}).broadcast({&view, 1}, 1, root);
  return group.rank() == root ? message : decode<T>(received[0]);
}

}  // namespace ddpffi
