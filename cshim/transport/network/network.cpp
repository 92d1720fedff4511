#include "transport/network/network.h"

#include "base/hash.h"
#include "transport/network/quantized.h"
#include "transport/pieces.h"

namespace ddpffi {
namespace {

// The size of the pieces in which a rank exchanges large data with each of its `peers`. A piece is
// summed or passed on while the next ones travel.
size_t network_piece_size(size_t peers) { return peers <= 1 ? 512 << 10 : 2 * kMaxOnLink; }

}  // namespace

// The limit shrinks with the ranks on a host, since a leader sends all payloads to each of them.
bool NetworkTransport::fits_inline(size_t total) const {
  // A pair's exchange takes no more trips than this, and has fewer copies.
  const size_t most = team().size() == 2 ? 8 << 10 : 128 << 10;
  return route_.channel == Gloo::kFirstCollective &&
         total <= most / std::ranges::max(team().hosts(), {}, &Ranks::size).size();
}

// Returns all ranks' payloads in host order, which are `total` bytes together.
std::string NetworkTransport::gather_inline(Call& call, Bytes payload, size_t total) {
  const Signature signature = check_ ? call.signature : Signature{Hash().add(total).value(), 0};
  try {
    std::string all = agree(team(), call.waiter, signature,
                            {reinterpret_cast<const char*>(payload.data()), payload.size()});
    if (all.size() != total) throw Disagreement();
    call.agreed = true;
    exchanges_ahead_ = 0;
    return all;
  } catch (const Disagreement&) {
    ++route_.epoch;
    throw;
  }
}

void NetworkTransport::start(Exchange& exchange, Call& call) {
  // A send on a link does not wait for its receiver, which would keep the messages of a rank that
  // runs ahead without limit.
  constexpr int kMaxExchangesAhead = 32;
  const bool must_meet =
      (check_ && !call.agreed) || (fits_inline(0) && ++exchanges_ahead_ > kMaxExchangesAhead);
  exchange.start(must_meet ? std::function<void()>([&] { barrier(call); }) : nullptr);
}

// If we exit, peers may learn of that before Gloo's last bytes arrive, so say that the call ended.
void NetworkTransport::finish(Call& call) {
  if (!std::exchange(route_.has_sent_on_gloo, false)) return;
  for (const auto& [peer, mark] :
       team().peer_table().announce_next_step(team().in_group(team().others()))) {
    call.waiter.await_sent(peer, mark);
  }
}

// Asking the peers takes a message to each, which only a few ranks repay.
size_t NetworkTransport::max_size_for_waiter() const { return team().size() <= 4 ? 1 << 20 : 0; }

bool NetworkTransport::peers_are_ready() {
  PeerTable& table = team().peer_table();
  table.announce_next_step(team().others());
  return table.poll_until([&] {
    return std::ranges::all_of(team().others(), [&](int64_t peer) {
      return table.answer_of(peer, 0) > table.steps() || table.has_message(peer, Topic::kCall);
    });
  });
}

// With one peer, or little data, nothing competes for the link.
size_t NetworkTransport::window_for(size_t received) const {
  return team().size() > 2 && received > (1 << 20) ? route_.window() : SIZE_MAX;
}

void NetworkTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  Exchange exchange(route_, call.waiter, window_for(total_size(outputs)));
  const size_t step = team().size() <= 2 ? SIZE_MAX / 2 : network_piece_size(team().size() - 1);
  for (int64_t steps = 1; steps < team().size(); ++steps) {
    exchange.send_pieces(peer_after(steps), inputs[peer_after(steps)], step);
    exchange.receive_pieces(peer_before(steps), outputs[peer_before(steps)], step);
  }
  start(exchange, call);
  copy_bytes(outputs[team().rank()], inputs[team().rank()].data());
  exchange.wait_all();
}

void NetworkTransport::broadcast(Call& call, Bytes data, int64_t root) {
  const int64_t rank = team().rank();
  if (fits_inline(data.size())) {
    const std::string all = gather_inline(call, rank == root ? data : Bytes(), data.size());
    if (rank != root) copy_bytes(data, reinterpret_cast<const std::byte*>(all.data()));
    return;
  }
  const int64_t peers = team().size() - 1;
  if (peers > 1 && data.size() > peers * network_piece_size(peers)) {
    std::vector<Bytes> outputs(team().size());
    outputs[root] = data;
    return gather_in_ring(call, outputs, outputs[rank]);
  }
  // A ring would be mostly idle, so each peer gets a share and passes it on to the others.
  const auto share = [&](int64_t of) { return share_of(data, of - (of > root ? 1 : 0), peers); };
  Exchange exchange(route_, call.waiter);
  std::optional<Exchange::Id> own_share;
  for (const int64_t peer : team().others()) {
    if (rank == root) {
      exchange.send(peer, share(peer));
    } else if (peer == root) {
      own_share = exchange.receive(root, share(rank));
    } else {
      exchange.receive(peer, share(peer), Exchange::kPassedOn);
    }
  }
  start(exchange, call);
  if (own_share && peers > 1) {
    exchange.wait(*own_share);
    for (int64_t steps = 1; steps <= peers; ++steps) {
      if (peer_after(steps) == root) continue;
      exchange.send(peer_after(steps), share(rank), Exchange::kPassedOn);
    }
  }
  exchange.wait_all();
}

// A reduce-scatter that sums each round's data while the next rounds travel.
void NetworkTransport::reduce_in_rounds(Call& call, Bytes output, BytesList inputs,
                                        const Reduction& reduction) {
  const int64_t rank = team().rank();
  const size_t peers = std::max<int64_t>(team().size() - 1, 1);
  const size_t step = network_piece_size(peers);
  // A link stays fuller if each peer in turn sends several pieces.
  const size_t span = peers == 1 ? step : step * std::clamp<size_t>(64 / peers, 1, 4);
  const size_t rounds = divide_up(largest(inputs), span);
  const size_t ahead = rounds <= 2 ? 2 : 1 + divide_up(route_.window(), span * peers);
  const auto part = [&](Bytes whole, size_t round) { return slice(whole, round * span, span); };
  const size_t per_peer = align_up(std::min(output.size(), ahead * span));
  const Scratch received(per_peer * peers);

  Exchange exchange(route_, call.waiter, window_for(output.size() * peers));
  // By round and peer, the first of its pieces.
  std::vector<Exchange::Id> receives(rounds * team().size());
  std::vector<Exchange::Id> sends(receives.size());
  const auto post = [&](size_t round) {
    for (int64_t steps = 1; steps < team().size() && round < rounds; ++steps) {
      const int64_t from = peer_before(steps);
      const int64_t to = peer_after(steps);
      const Bytes place = slice(received.bytes(), (steps - 1) * per_peer + round % ahead * span,
                                part(output, round).size());
      receives[round * team().size() + from] = exchange.receive_pieces(from, place, step);
      sends[round * team().size() + to] = exchange.send_pieces(to, part(inputs[to], round), step);
    }
  };
  for (size_t round = 0; round < ahead; ++round) post(round);
  start(exchange, call);

  std::vector<const std::byte*> sources(team().size());
  for (size_t round = 0; round < rounds; ++round) {
    const std::vector<Bytes> sums = pieces_of(part(output, round), step);
    for (size_t index = 0; index < sums.size(); ++index) {
      sources[rank] = part(inputs[rank], round).data() + index * step;
      for (const int64_t peer : team().others()) {
        const size_t first = round * team().size() + peer;
        sources[peer] = exchange.read(receives[first] + index);
        if (inputs[peer].data() == output.data()) exchange.wait(sends[first] + index);
      }
      find_kernel(reduction.dtype, reduction.op)(sums[index].data(), sources, sums[index].size(),
                                                 reduction);
    }
    post(round + ahead);
  }
  exchange.wait_all();
}

// In a ring a link carries one connection, which TCP keeps full. Several connections that take
// turns leave it idle for a fifth of the time. But a ring takes a trip for each rank.
bool NetworkTransport::fills_ring(BytesList parts) const {
  return team().size() > 2 && total_size(parts) > parts.size() * kMaxOnLink;
}

// A part starts at the rank after its owner. Each rank adds its own values and passes it on.
void NetworkTransport::reduce_in_ring(Call& call, Bytes output, BytesList inputs,
                                      const TwoStepReduction& steps) {
  constexpr size_t kMaxReceived = 16 << 20;
  const int64_t peers = team().size() - 1;
  const size_t step = network_piece_size(peers);
  const size_t span = std::min(divide_up(kMaxReceived, peers * step) * step, largest(inputs));
  const Scratch received(align_up(span) * peers);
  const ReduceKernel kernel = find_kernel(steps.partial.dtype, steps.partial.op);
  for (size_t offset = 0; offset < largest(inputs); offset += span) {
    const auto own_values = [&](int64_t hop) {
      return slice(inputs[peer_before(hop + 1)], offset, span);
    };
    const auto place = [&](int64_t hop) {
      return slice(received.bytes(), (hop - 1) * align_up(span), own_values(hop).size());
    };
    Exchange exchange(route_, call.waiter);
    for (int64_t hop = 1; hop <= peers; ++hop) {
      exchange.receive_pieces(peer_before(1), place(hop), step);
    }
    exchange.send_pieces(peer_after(1), own_values(0), step);
    start(exchange, call);
    Exchange::Id next = 0;
    for (int64_t hop = 1; hop <= peers; ++hop) {
      for (size_t done = 0; const Bytes sum : pieces_of(place(hop), step)) {
        const std::array<const std::byte*, 2> sources{exchange.read(next++),
                                                      own_values(hop).data() + done};
        if (hop < peers) {
          kernel(sum.data(), sources, sum.size(), steps.partial);
          exchange.send(peer_after(1), sum);
        } else {
          const Bytes result = output.subspan(offset + done, sum.size());
          kernel(result.data(), sources, result.size(), steps.partial);
          steps.finish(result, result);
        }
        done += sum.size();
      }
    }
    exchange.wait_all();
  }
}

// Each rank passes every piece on to the next rank.
void NetworkTransport::gather_in_ring(Call& call, BytesList outputs, Bytes input) {
  const int64_t peers = team().size() - 1;
  const size_t step = network_piece_size(peers);
  Exchange exchange(route_, call.waiter);
  std::vector<std::pair<Exchange::Id, Bytes>> to_pass_on;
  for (int64_t steps = 1; steps <= peers; ++steps) {
    for (const Bytes piece : pieces_of(outputs[peer_before(steps)], step)) {
      const Exchange::Id id = exchange.receive(peer_before(1), piece);
      if (steps < peers) to_pass_on.emplace_back(id, piece);
    }
  }
  exchange.send_pieces(peer_after(1), input, step);
  start(exchange, call);
  copy_bytes(outputs[team().rank()], input.data());
  for (const auto& [id, piece] : to_pass_on) {
    exchange.wait(id);
    exchange.send(peer_after(1), piece);
  }
  exchange.wait_all();
}

void NetworkTransport::all_gather(Call& call, BytesList outputs, Bytes input) {
  if (fills_ring(outputs)) return gather_in_ring(call, outputs, input);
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
  // For a pair, swapping everything saves a trip and sends no more bytes, but doubles the summing.
  if (team().size() == 2 && data.size() <= 2 * network_piece_size(1)) {
    return reduce_in_rounds(call, data, std::array{data, data}, reduction);
  }
  Transport::all_reduce(call, data, reduction);
}

void NetworkTransport::all_reduce_quantized(Call& call, Bytes data, const Reduction& reduction,
                                            const Quantization& quantization) {
  quantization.feedback->start(data.size() / sizeof(float));
  exchange_quantized(*this, call, data, reduction, quantization, 0);
}

void NetworkTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  if (!fits_inline(data.size() * team().size()))
    return Transport::reduce(call, data, root, reduction);
  reduce_inline(call, team().rank() == root ? data : Bytes(), data, 0, reduction);
}

void NetworkTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                      const Reduction& reduction) {
  // Partial results that are wider than the values would cost more bytes than a ring saves.
  if (const TwoStepReduction steps(reduction); fills_ring(inputs) && steps.is_exact() &&
                                               steps.scale == 1 && reduction.op != DDP_PREMUL_SUM) {
    return reduce_in_ring(call, output, inputs, steps);
  }
  // Inline, every part goes to every rank, which is faster only while latency dominates.
  if (!fits_inline(16 * total_size(inputs) * inputs.size())) {
    return reduce_in_rounds(call, output, inputs, reduction);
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
