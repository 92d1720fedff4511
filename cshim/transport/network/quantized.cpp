#include "transport/network/quantized.h"

#include "transport/pieces.h"

namespace ddpffi {

void exchange_quantized(Transport& transport, Call& call, Bytes data, const Reduction& reduction,
                        const Quantization& quantization, size_t offset) {
  const int64_t rank = transport.team().rank();
  const int64_t size = transport.team().size();
  const QuantizeKernels& kernels =
      quantization.bits == 4 ? vector_kernels().int4 : vector_kernels().int8;
  const std::vector<Bytes> shares = shares_of(data, size);
  const auto values = [&](int64_t of) {
    return std::span(reinterpret_cast<float*>(shares[of].data()), shares[of].size() / 4);
  };
  const auto encode_share = [&](int64_t of, Bytes to) {
    const size_t start = offset + (shares[of].data() - data.data()) / 4;
    ErrorFeedback& feedback = *quantization.feedback;
    kernels.encode(to.data(), values(of), feedback.last.data() + start,
                   feedback.next.data() + start);
  };

  // A place for each share, and for each peer's part of this rank's share.
  const auto encoded_size = [&](int64_t of) {
    return quantized_size(values(of).size(), quantization.bits);
  };
  const Scratch scratch(2 * size * encoded_size(0));
  std::vector<Bytes> places = equal_parts(scratch.bytes(), 2 * size);
  const std::span<Bytes> encoded = std::span(places).first(size);
  const std::span<Bytes> received = std::span(places).last(size);
  for (const int64_t peer : transport.team().others()) {
    encoded[peer] = encoded[peer].first(encoded_size(peer));
    received[peer] = received[peer].first(encoded_size(rank));
    encode_share(peer, encoded[peer]);
  }
  const Bytes own = std::exchange(encoded[rank], {}).first(encoded_size(rank));
  received[rank] = {};
  transport.all_to_all(call, received, encoded);

  for (const int64_t peer : transport.team().others()) {
    kernels.add(values(rank), received[peer].data());
  }
  encoded[rank] = own;
  encode_share(rank, own);
  transport.all_gather(call, encoded, own);
  const auto divisor = static_cast<float>(reduction.op == DDP_AVG ? reduction.divisor : 1);
  for (int64_t of = 0; of < size; ++of) {
    if (!kernels.decode(values(of), encoded[of].data(), divisor)) {
      quantization.feedback->is_spoiled = true;
    }
  }
}

}  // namespace ddpffi
