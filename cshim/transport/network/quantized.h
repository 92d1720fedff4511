// An all-reduce of float32 that sends 4 or 8 bits of each value.
#pragma once

#include "transport/transport.h"

namespace ddpffi {

// Each rank sums one share of the quantized data, and sends that sum, quantized again, to all. It
// does not quantize its own part of that share, so its feedback there is the error of the sum.
// `data` starts at the feedback's value number `offset`.
void exchange_quantized(Transport& transport, Call& call, Bytes data, const Reduction& reduction,
                        const Quantization& quantization, size_t offset);

}  // namespace ddpffi
