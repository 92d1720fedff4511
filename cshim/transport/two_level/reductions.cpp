// The collectives that combine values: each host's first, and then the hosts' partial results.
#include "transport/pieces.h"
#include "transport/two_level/two_level.h"

namespace ddpffi {
namespace {

// A reduction in two parts. Partial results of half types are float32, so they are rounded once.
struct Split {
  explicit Split(const Reduction& whole)
      : whole(whole),
        half(is_complex(whole.dtype) ? real_part(whole.dtype) : whole.dtype),
        scale((half == DDP_FLOAT16 || half == DDP_BFLOAT16) && whole.op != DDP_MIN &&
                      whole.op != DDP_MAX
                  ? 2
                  : 1),
        across{scale == 1                ? whole.dtype
               : is_complex(whole.dtype) ? DDP_COMPLEX64
                                         : DDP_FLOAT32,
               whole.op == DDP_AVG || whole.op == DDP_PREMUL_SUM ? DDP_SUM : whole.op,
               1,
               {}} {}

  // The exact mean of integers needs more bits than a partial sum has.
  bool is_exact() const { return whole.op != DDP_AVG || !is_integer(whole.dtype); }

  void widen(std::byte* to, Bytes from) const {
    if (scale == 1) return stage(to, from);
    widen_halves(half, reinterpret_cast<float*>(to), from.data(), from.size() / 2);
  }

  // Turns the combination of all partial results, which it may change, into the result.
  void finish(Bytes result, Bytes total) const {
    if (whole.op == DDP_AVG) {
      const std::byte* sum = total.data();
      find_kernel(across.dtype, DDP_AVG)(total.data(), {&sum, 1}, total.size(), whole);
    }
    if (scale == 1) return copy_bytes(result, total.data());
    narrow_to_halves(half, result.data(), reinterpret_cast<float*>(total.data()),
                     result.size() / 2);
  }

  const Reduction& whole;
  const Dtype half;
  // How many times as large a partial result is.
  const size_t scale;
  const Reduction across;
};

}  // namespace

// Leaves this host's partial result of the inputs, end to end, at `partial`.
void TwoLevelTransport::reduce_on_host(Call& call, std::byte* partial, BytesList inputs,
                                       const Reduction& reduction) {
  const Split split(reduction);
  Bytes joined = inputs[0];
  if (inputs.size() > 1 || split.scale > 1) {
    joined = joined_.at_least(total_size(inputs) * split.scale);
    for (std::byte* next = joined.data(); const Bytes& input : inputs) {
      split.widen(next, input);
      next += input.size() * split.scale;
    }
  }
  Reduction on_host = split.across;
  std::vector<double> factors;
  if (reduction.op == DDP_PREMUL_SUM) {
    for (const int64_t rank : team().own_host()) factors.push_back(reduction.factors[rank]);
    on_host.op = DDP_PREMUL_SUM;
    on_host.factors = factors;
  }
  const Team& host = local_->team();
  local_->reduce_scatter(call, share_of({partial, joined.size()}, host.rank(), host.size()),
                         shares_of(joined, host.size()), on_host);
}

void TwoLevelTransport::all_reduce(Call& call, Bytes data, const Reduction& reduction) {
  const Split split(reduction);
  if (!split.is_exact()) return Transport::all_reduce(call, data, reduction);
  // The result follows the partial one in the room, unless it can take its place.
  const auto result_in = [&](const Piece& piece) {
    const size_t size = piece.of(data).size();
    return piece.room.subspan(split.scale == 1 ? 0 : align_up(size * split.scale), size);
  };
  const auto load = [&](Call& on_host, const Piece& piece) {
    reduce_on_host(on_host, piece.room.data(), std::array{piece.of(data)}, reduction);
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    const Bytes result = result_in(piece);
    const Bytes partial = piece.room.first(result.size() * split.scale);
    const Team& leaders = piece.across->team();
    if (split.scale == 1 || piece.across->rides(partial.size() * leaders.size())) {
      piece.across->all_reduce(across, partial, split.across);
      return split.finish(result, partial);
    }
    // Results go back at half the size.
    const std::vector<Bytes> results = shares_of(result, leaders.size());
    std::vector<Bytes> partials;
    partials.reserve(results.size());
    for (const Bytes& share : results) {
      partials.push_back(partial.subspan(total_size(partials), share.size() * split.scale));
    }
    piece.across->reduce_scatter(across, partials[leaders.rank()], partials, split.across);
    split.finish(results[leaders.rank()], partials[leaders.rank()]);
    piece.across->all_gather(across, results, results[leaders.rank()]);
  };
  const auto unload = [&](Call&, const Piece& piece) {
    copy_bytes(piece.of(data), result_in(piece).data());
  };
  pipeline(call, count_pieces(data.size() * (split.scale == 1 ? 1 : 3)), {load, cross, unload});
}

void TwoLevelTransport::reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) {
  const Split split(reduction);
  if (!split.is_exact()) return Transport::reduce(call, data, root, reduction);
  const auto partial_in = [&](const Piece& piece) {
    return piece.room.first(piece.of(data).size() * split.scale);
  };
  const auto load = [&](Call& on_host, const Piece& piece) {
    reduce_on_host(on_host, piece.room.data(), std::array{piece.of(data)}, reduction);
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    piece.across->reduce(across, partial_in(piece), team().host_of(root), split.across);
  };
  const auto unload = [&](Call&, const Piece& piece) {
    if (team().rank() == root) split.finish(piece.of(data), partial_in(piece));
  };
  pipeline(call, count_pieces(data.size() * split.scale), {load, cross, unload});
}

void TwoLevelTransport::reduce_scatter(Call& call, Bytes output, BytesList inputs,
                                       const Reduction& reduction) {
  const Split split(reduction);
  if (!split.is_exact()) return Transport::reduce_scatter(call, output, inputs, reduction);
  const auto load = [&](Call& on_host, const Piece& piece) {
    std::vector<Bytes> parts;
    for (const int64_t rank : team().host_order()) parts.push_back(piece.of(inputs[rank]));
    reduce_on_host(on_host, piece.room.data(), parts, reduction);
  };
  const auto cross = [&](Call& across, const Piece& piece) {
    const std::vector<Bytes> blocks = lay_out(piece, inputs, split.scale).of_hosts;
    piece.across->reduce_scatter(across, blocks[piece.across->team().rank()], blocks, split.across);
  };
  const auto unload = [&](Call&, const Piece& piece) {
    split.finish(piece.of(output), lay_out(piece, inputs, split.scale).of_ranks[team().rank()]);
  };
  pipeline(call, count_pieces(total_size(inputs) * split.scale), {load, cross, unload});
}

}  // namespace ddpffi
