#include "transport/network/network.h"

#include "base/hash.h"
#include "transport/pieces.h"

namespace ddpffi {

// A leader sends the whole to each rank of its host.
bool NetworkTransport::rides(size_t total) const {
  constexpr size_t kMostCargo = 128 << 10;
  return channel_ == Gloo::kFirstLane &&
         total <= kMostCargo / std::ranges::max(team().hosts(), {}, &Ranks::size).size();
}

// Returns all ranks' cargo in host order, which is `total` bytes.
std::string NetworkTransport::ride(Call& call, Bytes cargo, size_t total) {
  const Signature signature = check_ ? call.signature : Signature{Hash().add(total).value(), 0};
  std::string all = agree(team(), call.watch, signature,
                          {reinterpret_cast<const char*>(cargo.data()), cargo.size()});
  if (all.size() != total) throw Disagreement();
  call.agreed = true;
  return all;
}

void NetworkTransport::exchange(Call& call, Parcels receives, Parcels sends) {
  if (check_ && !call.agreed) barrier(call);
  used_gloo_ = true;
  const auto is_empty = [](const Parcel& parcel) { return parcel.data.empty(); };
  std::erase_if(receives, is_empty);
  std::erase_if(sends, is_empty);
  if (!receives.empty() || !sends.empty()) gloo_->exchange(call.watch, channel_, receives, sends);
}

// News of our exit may overtake what Gloo has left in its sockets for the peers.
void NetworkTransport::finish(Call& call) {
  if (!std::exchange(used_gloo_, false)) return;
  for (const auto& [peer, mark] :
       team().roster().announce_end_of_call(team().in_group(team().others()))) {
    call.watch.group().await_sent(peer, mark, call.watch);
  }
}

void NetworkTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  const int64_t rank = team().rank();
  const int64_t size = team().size();
  Parcels receives;
  Parcels sends;
  // Each starts with another peer, so that they do not all crowd one link.
  for (int64_t turn = 1; turn < size; ++turn) {
    receives.push_back({(rank + size - turn) % size, outputs[(rank + size - turn) % size]});
    sends.push_back({(rank + turn) % size, inputs[(rank + turn) % size]});
  }
  exchange(call, std::move(receives), std::move(sends));
  copy_bytes(outputs[rank], inputs[rank].data());
}

// The root sends each piece once, a share to each peer, and the peers swap their shares while the
// next piece comes.
void NetworkTransport::broadcast(Call& call, Bytes data, int64_t root) {
  const int64_t rank = team().rank();
  if (rides(data.size())) {
    const std::string all = ride(call, rank == root ? data : Bytes(), data.size());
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
    const Bytes next = window(data, offset, step);
    Parcels receives;
    Parcels sends;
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
  if (!rides(total_size(outputs))) return Transport::all_gather(call, outputs, input);
  const std::string all = ride(call, input, total_size(outputs));
  for (const char* next = all.data(); const int64_t rank : team().host_order()) {
    copy_bytes(outputs[rank], reinterpret_cast<const std::byte*>(next));
    next += outputs[rank].size();
  }
}

// `output` gets the reduction of the inputs' bytes from `offset` on.
void NetworkTransport::reduce_riding(Call& call, Bytes output, Bytes input, size_t offset,
                                     const Reduction& reduction) {
  const std::string all = ride(call, input, input.size() * team().size());
  std::vector<const std::byte*> sources(team().size());
  for (const int64_t rank : team().host_order()) {
    sources[rank] = reinterpret_cast<const std::byte*>(all.data()) + offset;
    offset += input.size();
  }
  find_kernel(reduction.dtype, reduction.op)(output.data(), sources, output.size(), reduction);
}

void NetworkTransport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  if (rides(data.size() * team().size())) return reduce_riding(call, data, data, 0, reduction);
  // For a pair, swapping everything costs no more bytes than swapping halves twice.
  if (team().size() == 2) {
    return Transport::reduce_scatter(call, data, std::vector<Bytes>(2, data), reduction);
  }
  Transport::all_reduce(call, data, reduction);
}

void NetworkTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  if (!rides(data.size() * team().size())) return Transport::reduce(call, data, root, reduction);
  reduce_riding(call, team().rank() == root ? data : Bytes(), data, 0, reduction);
}

void NetworkTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                      const Reduction& reduction) {
  // Riding sends every part to every rank, which only pays while latency is all that counts.
  if (!rides(4 * total_size(inputs) * inputs.size())) {
    return Transport::reduce_scatter(call, output, inputs, reduction);
  }
  const Scratch joined(total_size(inputs));
  for (std::byte* next = joined.bytes().data(); const Bytes& part : inputs) {
    stage(next, part);
    next += part.size();
  }
  reduce_riding(call, output, joined.bytes(), total_size(inputs.first(team().rank())), reduction);
}

}  // namespace ddpffi
