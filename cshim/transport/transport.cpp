#include "transport/transport.h"

#include "transport/pieces.h"

namespace ddpffi {

void Transport::all_gather(Call& call, BytesList outputs, Bytes input) {
  all_to_all(call, outputs, std::vector<Bytes>(outputs.size(), input));
}

std::vector<std::string> Transport::all_gather_bytes(Call& call, std::string mine) {
  std::vector<uint64_t> sizes(team_.size(), mine.size());
  std::vector<Bytes> parts = equal_parts(std::as_writable_bytes(std::span(sizes)), team_.size());
  all_gather(call, parts, parts[team_.rank()]);

  std::vector<std::string> texts(team_.size());
  texts[team_.rank()] = std::move(mine);
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    texts[rank].resize(sizes[rank]);
    parts[rank] = std::as_writable_bytes(std::span(texts[rank]));
  }
  all_gather(call, parts, parts[team_.rank()]);
  return texts;
}

void Transport::gather(Call& call, BytesList outputs, Bytes input, int64_t root) {
  const std::vector<Bytes> nothing(team_.size());
  std::vector<Bytes> inputs = nothing;
  inputs[root] = input;
  all_to_all(call, outputs.empty() ? nothing : outputs, inputs);
}

void Transport::scatter(Call& call, Bytes output, BytesList inputs, int64_t root) {
  const std::vector<Bytes> nothing(team_.size());
  std::vector<Bytes> outputs = nothing;
  outputs[root] = output;
  all_to_all(call, outputs, inputs.empty() ? nothing : inputs);
}

// Each piece of the inputs is sent before that piece of the output is written, so they may alias.
void Transport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                               const Reduction& reduction) {
  constexpr size_t kMaxReceived = 32 << 20;
  const size_t step = align_up(kMaxReceived / inputs.size());
  std::vector<Bytes> sent(inputs.size());
  std::vector<const std::byte*> sources(inputs.size());
  size_t offset = 0;
  do {
    const Bytes mine = slice(output, offset, step);
    const Scratch received(mine.size() * inputs.size());
    std::vector<Bytes> parts = equal_parts(received.bytes(), team_.size());
    std::ranges::transform(inputs, sent.begin(),
                           [&](Bytes all) { return slice(all, offset, step); });
    parts[team_.rank()] = sent[team_.rank()];
    all_to_all(call, parts, sent);
    std::ranges::transform(parts, sources.begin(), &Bytes::data);
    find_kernel(reduction.dtype, reduction.op)(mine.data(), sources, mine.size(), reduction);
    offset += step;
  } while (offset < largest(inputs));
}

void Transport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  const std::vector<Bytes> shares = shares_of(data, team_.size());
  reduce_scatter(call, shares[team_.rank()], shares, reduction);
  all_gather(call, shares, shares[team_.rank()]);
}

void Transport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  const std::vector<Bytes> shares = shares_of(data, team_.size());
  const Scratch mine(shares[team_.rank()].size());
  reduce_scatter(call, mine.bytes(), shares, reduction);
  gather(call, team_.rank() == root ? BytesList(shares) : BytesList(), mine.bytes(), root);
}

GlooPeer Transport::gloo_to(int64_t peer, WaitContext* /*waiter*/) {
  fail(DDP_ERROR_INTERNAL, "Gloo does not reach ", name_rank(peer));
}

}  // namespace ddpffi
