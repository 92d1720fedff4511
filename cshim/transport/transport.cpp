#include "transport/transport.h"

#include <cstring>

namespace ddpffi {

void Transport::gather(Call& call, BytesList outputs, Bytes input, int64_t root) {
  const std::vector<Bytes> nothing(call.watch.mesh().size());
  std::vector<Bytes> inputs = nothing;
  inputs[root] = input;
  all_to_all(call, outputs.empty() ? nothing : outputs, inputs);
}

void Transport::scatter(Call& call, Bytes output, BytesList inputs, int64_t root) {
  const std::vector<Bytes> nothing(call.watch.mesh().size());
  std::vector<Bytes> outputs = nothing;
  outputs[root] = output;
  all_to_all(call, outputs, inputs.empty() ? nothing : inputs);
}

}  // namespace ddpffi
