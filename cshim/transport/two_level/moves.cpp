// The collectives that only move bytes between hosts.
#include <numeric>

#include "transport/pieces.h"
#include "transport/two_level/two_level.h"

namespace ddpffi {

TwoLevelTransport::Places TwoLevelTransport::lay_out(const Piece& piece, BytesList parts,
                                                     size_t scale) const {
  Places places{std::vector<Bytes>(parts.size()), {}};
  std::byte* next = piece.room.data();
  for (const Ranks& host : team().hosts()) {
    std::byte* start = next;
    for (const int64_t rank : host) {
      places.of_ranks[rank] = {next, piece.of(parts[rank]).size() * scale};
      next += places.of_ranks[rank].size();
    }
    places.of_hosts.emplace_back(start, next);
  }
  return places;
}

void TwoLevelTransport::barrier(Call& call) {
  pipeline(
      call, 1,
      {nullptr, [&](Call& across, const Piece& piece) { piece.across->barrier(across); }, nullptr});
}

void TwoLevelTransport::broadcast(Call& call, Bytes data, int64_t root) {
  const auto load = [&](Call&, const Piece& piece) {
    if (team().rank() == root) stage(piece.room.data(), piece.of(data));
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    piece.across->broadcast(across, piece.room.first(piece.of(data).size()), team().host_of(root));
  };
  const auto unload = [&](Call&, const Piece& piece) {
    if (team().rank() != root) copy_bytes(piece.of(data), piece.room.data());
  };
  pipeline(call, count_pieces(data.size()), {load, cross, unload});
}

void TwoLevelTransport::all_gather(Call& call, BytesList outputs, Bytes input) {
  const auto load = [&](Call&, const Piece& piece) {
    stage(lay_out(piece, outputs).of_ranks[team().rank()].data(), piece.of(input));
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    const std::vector<Bytes> blocks = lay_out(piece, outputs).of_hosts;
    piece.across->all_gather(across, blocks, blocks[piece.across->team().rank()]);
  };
  const auto unload = [&](Call&, const Piece& piece) {
    for (size_t rank = 0; const Bytes& place : lay_out(piece, outputs).of_ranks) {
      copy_bytes(piece.of(outputs[rank++]), place.data());
    }
  };
  pipeline(call, count_pieces(total_size(outputs)), {load, cross, unload});
}

// Only a part's two ends know its size. So a host's ranks first show each other theirs, and the
// leaders find the host with the most to move, which sets the number of pieces.
void TwoLevelTransport::all_to_all(Call& call, BytesList outputs, BytesList inputs) {
  const Ranks& host = team().own_host();
  const int64_t size = team().size();
  const int64_t own_host = team().host_of(team().rank());
  enum Way : uint8_t { kOut, kIn };
  // By local rank, way and remote rank; and then the total of each host.
  std::vector<uint64_t> sizes(host.size() * 2 * size + team().hosts().size());
  const auto entry = [&](int64_t local, Way way, int64_t remote) {
    return (local * 2 + way) * size + remote;
  };
  const auto table_in = [&](const Piece& piece) {
    return std::span(reinterpret_cast<uint64_t*>(piece.room.data()), sizes.size());
  };
  const auto show_sizes = [&](Call&, const Piece& piece) {
    for (int64_t rank = 0; rank < size; ++rank) {
      const bool is_remote = team().host_of(rank) != own_host;
      table_in(piece)[entry(local_->team().rank(), kOut, rank)] =
          is_remote ? inputs[rank].size() : 0;
      table_in(piece)[entry(local_->team().rank(), kIn, rank)] =
          is_remote ? outputs[rank].size() : 0;
    }
  };
  const auto share_totals = [&](Call& across, const Piece& piece) {
    const std::span totals = table_in(piece).last(team().hosts().size());
    totals[own_host] = std::accumulate(table_in(piece).begin(), totals.begin(), uint64_t{0});
    const auto parts = equal_parts(std::as_writable_bytes(totals), std::ssize(totals));
    piece.across->all_gather(across, parts, parts[own_host]);
  };
  const auto keep_sizes = [&](Call&, const Piece& piece) {
    std::ranges::copy(table_in(piece), sizes.begin());
  };
  pipeline(call, 1, {show_sizes, share_totals, keep_sizes});

  std::vector<Bytes> near_outputs;
  std::vector<Bytes> near_inputs;
  for (const int64_t rank : host) {
    near_outputs.push_back(outputs[rank]);
    near_inputs.push_back(inputs[rank]);
  }
  Call on_host{call.watch, {call.signature.hash, 0}};
  local_->all_to_all(on_host, near_outputs, near_inputs);

  // For each way and host, the room has a block, ordered by sender and then by receiver.
  const auto lay_out_way = [&](const Piece& piece, Way way, std::byte* next) {
    Places places{std::vector<Bytes>(size), {}};
    for (const Ranks& far : team().hosts()) {
      std::byte* start = next;
      const size_t receivers = way == kOut ? far.size() : host.size();
      for (size_t pair = 0; pair < far.size() * host.size(); ++pair) {
        const size_t sender = pair / receivers;
        const size_t receiver = pair % receivers;
        const auto local = static_cast<int64_t>(way == kOut ? sender : receiver);
        const int64_t remote = far[way == kOut ? receiver : sender];
        const Bytes place(next, piece.size_of(sizes[entry(local, way, remote)]));
        if (local == local_->team().rank()) places.of_ranks[remote] = place;
        next += place.size();
      }
      places.of_hosts.emplace_back(start, next);
    }
    return places;
  };
  const auto lay_out_both = [&](const Piece& piece) {
    Places out = lay_out_way(piece, kOut, piece.room.data());
    Places in = lay_out_way(piece, kIn, piece.room.data() + total_size(out.of_hosts));
    return std::array{std::move(out), std::move(in)};
  };
  const auto load = [&](Call&, const Piece& piece) {
    const auto places = lay_out_both(piece);
    for (size_t rank = 0; const Bytes& place : places[kOut].of_ranks) {
      copy_bytes(place, piece.of(inputs[rank++]).data());
    }
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    const auto places = lay_out_both(piece);
    piece.across->all_to_all(across, places[kIn].of_hosts, places[kOut].of_hosts);
  };
  const auto unload = [&](Call&, const Piece& piece) {
    const auto places = lay_out_both(piece);
    for (size_t rank = 0; const Bytes& place : places[kIn].of_ranks) {
      stage(piece.of(outputs[rank++]).data(), place);
    }
  };
  const uint64_t most = std::ranges::max(std::span(sizes).last(team().hosts().size()));
  if (most > 0) pipeline(call, count_pieces(most), {load, cross, unload});
}

}  // namespace ddpffi
