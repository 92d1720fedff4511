#include "transport/network/network.h"

#include "base/hash.h"
#include "transport/pieces.h"

namespace ddpffi {

// The limit shrinks with the ranks on a host, since a leader sends all payloads to each of them.
bool NetworkTransport::fits_inline(size_t total) const {
  constexpr size_t kMaxInlineBytes = 128 << 10;
  return channel_ == Gloo::kFirstCollective &&
         total <= kMaxInlineBytes / std::ranges::max(team().hosts(), {}, &Ranks::size).size();
}

// Returns all ranks' payloads in host order, which are `total` bytes together.
std::string NetworkTransport::gather_inline(Call& call, Bytes payload, size_t total) {
  const Signature signature = check_ ? call.signature : Signature{Hash().add(total).value(), 0};
  std::string all = agree(team(), call.waiter, signature,
                          {reinterpret_cast<const char*>(payload.data()), payload.size()});
  if (all.size() != total) throw Disagreement();
  call.agreed = true;
  return all;
}

void NetworkTransport::exchange(Call& call, PeerBuffers receives, PeerBuffers sends) {
  if (check_ && !call.agreed) barrier(call);
  used_gloo_ = true;
  const auto is_empty = [](const PeerBuffer& buffer) { return buffer.data.empty(); };
  std::erase_if(receives, is_empty);
  std::erase_if(sends, is_empty);
  if (!receives.empty() || !sends.empty()) gloo_->exchange(call.waiter, channel_, receives, sends);
}

// If we exit, peers may learn of that before Gloo's last bytes arrive, so say that the call ended.
void NetworkTransport::finish(Call& call) {
  if (!std::exchange(used_gloo_, false)) return;
  for (const auto& [peer, mark] :
       team().peer_table().announce_end_of_call(team().in_group(team().others()))) {
    call.waiter.await_sent(peer, mark);
  }
}

void NetworkTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  const int64_t rank = team().rank();
  const int64_t size = team().size();
  PeerBuffers receives;
  PeerBuffers sends;
  // Each rank starts with a different peer, so that they do not all use one link at once.
  for (int64_t step = 1; step < size; ++step) {
    receives.push_back({(rank + size - step) % size, outputs[(rank + size - step) % size]});
    sends.push_back({(rank + step) % size, inputs[(rank + step) % size]});
  }
  exchange(call, std::move(receives), std::move(sends));
  copy_bytes(outputs[rank], inputs[rank].data());
}

// The root sends each piece once, a share to each peer, and the peers swap their shares while the
// next piece comes.
void NetworkTransport::broadcast(Call& call, Bytes data, int64_t root) {
  const int64_t rank = team().rank();
  if (fits_inline(data.size())) {
    const std::string all = gather_inline(call, rank == root ? data : Bytes(), data.size());
    if (rank != root) copy_bytes(data, reinterpret_cast<const std::byte*>(all.data()));
    return;
  }
  const int64_t peers = team().size() - 1;
  const size_t step = peers <= 1 ? data.size() : peers * (size_t{512} << 10);
  const auto share = [&](Bytes piece, int64_t of) {
    return share_of(piece, of - (of > root), peers);
  };
  Bytes last;
  for (size_t offset = 0; offset < data.size() + step; offset += step) {
    const Bytes next = slice(data, offset, step);
    PeerBuffers receives;
    PeerBuffers sends;
    for (const int64_t peer : team().others()) {
      if (rank == root) {
        sends.push_back({peer, share(next, peer)});
      } else if (peer == root) {
        receives.push_back({root, share(next, rank)});
      } else {
        sends.push_back({peer, share(last, rank)});
        receives.push_back({peer, share(last, peer)});
      }
    }
    exchange(call, std::move(receives), std::move(sends));
    last = next;
  }
}

void NetworkTransport::all_gather(Call& call, BytesList outputs, Bytes input) {
  if (!fits_inline(total_size(outputs))) return Transport::all_gather(call, outputs, input);
  const std::string all = gather_inline(call, input, total_size(outputs));
  for (const char* next = all.data(); const int64_t rank : team().host_order()) {
    copy_bytes(outputs[rank], reinterpret_cast<const std::byte*>(next));
    next += outputs[rank].size();
  }
}

// `output` gets the reduction of the inputs' bytes from `offset` on.
void NetworkTransport::reduce_inline(Call& call, Bytes output, Bytes input, size_t offset,
                                     const Reduction& reduction) {
  const std::string all = gather_inline(call, input, input.size() * team().size());
  std::vector<const std::byte*> sources(team().size());
  for (const int64_t rank : team().host_order()) {
    sources[rank] = reinterpret_cast<const std::byte*>(all.data()) + offset;
    offset += input.size();
  }
  find_kernel(reduction.dtype, reduction.op)(output.data(), sources, output.size(), reduction);
}

void NetworkTransport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  if (fits_inline(data.size() * team().size()))
    return reduce_inline(call, data, data, 0, reduction);
  // For a pair, swapping everything costs no more bytes than swapping halves twice.
  if (team().size() == 2) {
    return Transport::reduce_scatter(call, data, std::vector<Bytes>(2, data), reduction);
  }
  Transport::all_reduce(call, data, reduction);
}

void NetworkTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  if (!fits_inline(data.size() * team().size()))
    return Transport::reduce(call, data, root, reduction);
  reduce_inline(call, team().rank() == root ? data : Bytes(), data, 0, reduction);
}

void NetworkTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                      const Reduction& reduction) {
  // Inline, every part goes to every rank, which is faster only while latency dominates.
  if (!fits_inline(4 * total_size(inputs) * inputs.size())) {
    return Transport::reduce_scatter(call, output, inputs, reduction);
  }
  const Scratch concatenated(total_size(inputs));
  for (std::byte* next = concatenated.bytes().data(); const Bytes& part : inputs) {
    stage(next, part);
    next += part.size();
  }
  reduce_inline(call, output, concatenated.bytes(), total_size(inputs.first(team().rank())),
                reduction);
}

}  // namespace ddpffi
