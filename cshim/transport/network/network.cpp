#include "transport/network/network.h"

#include "base/hash.h"
#include "transport/network/quantized.h"
#include "transport/pieces.h"

namespace ddpffi {
namespace {

// The size of the pieces in which a rank exchanges large data with each of its `peers`. A piece is
// summed or passed on while the next ones travel.
size_t network_piece_size(int64_t peers) { return peers <= 1 ? 512 << 10 : 2 * kMaxOnLink; }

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

void NetworkTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  Exchange exchange(route_, call.waiter);
  // With one peer, nothing competes for the link.
  const size_t step = team().size() <= 2 ? SIZE_MAX / 2 : network_piece_size(team().size() - 1);
  std::vector<std::pair<int64_t, Bytes>> pieces;
  for (int64_t steps = 1; steps < team().size(); ++steps) {
    const Bytes input = inputs[peer_after(steps)];
    for (size_t offset = 0; offset < input.size(); offset += step) {
      exchange.send(peer_after(steps), slice(input, offset, step));
    }
    const Bytes output = outputs[peer_before(steps)];
    for (size_t offset = 0; offset < output.size(); offset += step) {
      pieces.emplace_back(peer_before(steps), slice(output, offset, step));
    }
  }
  // Gloo sends a piece only once its receive is posted, so each rank hears from few peers at once.
  const bool is_large = pieces.size() > 1 && total_size(outputs) > (1 << 20);
  const size_t window = is_large ? route_.window() / step : pieces.size();
  std::vector<Exchange::Id> receives;
  const auto post = [&](size_t index) {
    if (index < pieces.size())
      receives.push_back(exchange.receive(pieces[index].first, pieces[index].second));
  };
  for (size_t index = 0; index < window; ++index) post(index);
  start(exchange, call);
  copy_bytes(outputs[team().rank()], inputs[team().rank()].data());
  for (size_t index = 0; index + window < pieces.size(); ++index) {
    exchange.wait(receives[index]);
    post(index + window);
  }
  exchange.wait_all();
}

// The root sends each byte once, a share to each peer, and each peer passes its share on to the
// others.
void NetworkTransport::broadcast(Call& call, Bytes data, int64_t root) {
  const int64_t rank = team().rank();
  if (fits_inline(data.size())) {
    const std::string all = gather_inline(call, rank == root ? data : Bytes(), data.size());
    if (rank != root) copy_bytes(data, reinterpret_cast<const std::byte*>(all.data()));
    return;
  }
  const int64_t peers = team().size() - 1;
  const size_t step = peers <= 1 ? data.size() : peers * network_piece_size(peers);
  const auto piece = [&](size_t offset, int64_t of) {
    return share_of(slice(data, offset, step), of - (of > root ? 1 : 0), peers);
  };
  Exchange exchange(route_, call.waiter);
  std::vector<Exchange::Id> own_pieces;
  for (size_t offset = 0; offset < data.size(); offset += step) {
    for (const int64_t peer : team().others()) {
      if (rank == root) {
        exchange.send(peer, piece(offset, peer));
      } else if (peer == root) {
        own_pieces.push_back(exchange.receive(root, piece(offset, rank)));
      } else {
        exchange.receive(peer, piece(offset, peer), Exchange::kPassedOn);
      }
    }
  }
  start(exchange, call);
  for (size_t index = 0; index < own_pieces.size(); ++index) {
    exchange.wait(own_pieces[index]);
    for (int64_t steps = 1; steps <= peers; ++steps) {
      if (peer_after(steps) == root) continue;
      exchange.send(peer_after(steps), piece(index * step, rank), Exchange::kPassedOn);
    }
  }
  exchange.wait_all();
}

// A reduce-scatter that sums each piece while the next ones travel. If there are `results`, it also
// sends each sum to all peers, and receives theirs there. A result may be the same memory as an
// input, since a peer has received all of a piece before it sends that piece's sum.
void NetworkTransport::reduce_in_pieces(Call& call, Bytes output, BytesList inputs,
                                        const Reduction& reduction, BytesList results) {
  const int64_t rank = team().rank();
  const int64_t peers = team().size() - 1;
  const size_t step = network_piece_size(std::max<int64_t>(peers, 1));
  const size_t rounds = divide_up(largest(inputs), step);
  const size_t window =
      rounds <= 2 ? 2 : std::max<size_t>(2, route_.window() / (step * std::max<int64_t>(peers, 1)));
  const auto piece = [&](Bytes whole, size_t round) { return slice(whole, round * step, step); };
  const size_t per_peer = align_up(std::min(output.size(), window * step));
  const Scratch received(per_peer * peers);

  Exchange exchange(route_, call.waiter);
  // By round and peer.
  std::vector<Exchange::Id> receives(rounds * team().size());
  std::vector<Exchange::Id> sends(receives.size());
  const auto post = [&](size_t round) {
    for (int64_t steps = 1; steps <= peers && round < rounds; ++steps) {
      const int64_t from = peer_before(steps);
      const int64_t to = peer_after(steps);
      const Bytes place = slice(received.bytes(), (steps - 1) * per_peer + round % window * step,
                                piece(output, round).size());
      receives[round * team().size() + from] = exchange.receive(from, place);
      sends[round * team().size() + to] = exchange.send(to, piece(inputs[to], round));
      if (!results.empty()) exchange.receive(to, piece(results[to], round), Exchange::kPassedOn);
    }
  };
  for (size_t round = 0; round < window; ++round) post(round);
  start(exchange, call);

  std::vector<const std::byte*> sources(team().size());
  for (size_t round = 0; round < rounds; ++round) {
    const Bytes sum = piece(output, round);
    sources[rank] = piece(inputs[rank], round).data();
    for (const int64_t peer : team().others()) {
      sources[peer] = exchange.read(receives[round * team().size() + peer]);
      if (inputs[peer].data() == output.data()) exchange.wait(sends[round * team().size() + peer]);
    }
    find_kernel(reduction.dtype, reduction.op)(sum.data(), sources, sum.size(), reduction);
    post(round + window);
    for (int64_t steps = 1; steps <= peers && !results.empty(); ++steps) {
      exchange.send(peer_after(steps), sum, Exchange::kPassedOn);
    }
  }
  exchange.wait_all();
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
  // For a pair, swapping everything saves a trip and sends no more bytes, but doubles the summing.
  if (team().size() == 2 && data.size() <= 2 * network_piece_size(1)) {
    return reduce_in_pieces(call, data, std::array{data, data}, reduction);
  }
  const std::vector<Bytes> shares = shares_of(data, team().size());
  reduce_in_pieces(call, shares[team().rank()], shares, reduction, shares);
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
  // Inline, every part goes to every rank, which is faster only while latency dominates.
  if (!fits_inline(16 * total_size(inputs) * inputs.size())) {
    return reduce_in_pieces(call, output, inputs, reduction);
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
