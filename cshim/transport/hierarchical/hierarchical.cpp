#include "transport/hierarchical/hierarchical.h"

#include <numeric>

#include "transport/hierarchical/pipeline.h"
#include "transport/network/quantized.h"
#include "transport/pieces.h"
#include "transport/shm/engine.h"
#include "transport/two_step_reduction.h"

namespace ddpffi {
namespace {

class HierarchicalTransport final : public Transport {
 public:
  HierarchicalTransport(const Team& team, WaitContext& waiter, std::unique_ptr<Transport> local,
                        std::shared_ptr<SharedMemory> staging)
      : Transport(team),
        local_(std::move(local)),
        pipeline_(this->team(), waiter, *local_, std::move(staging)) {}

  const char* name() const override { return "gloo"; }
  Fifo* fifo() override { return local_->fifo(); }

  void barrier(Call& call) override {
    pipeline_.run(
        call, 1,
        {nullptr, [&](Call& inter_host, const Piece& piece) { piece.network->barrier(inter_host); },
         nullptr});
  }

  void broadcast(Call& call, Bytes data, int64_t root) override {
    const auto load = [&](Call&, const Piece& piece) {
      if (team().rank() == root) stage(piece.slot.data(), piece.of(data));
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      piece.network->broadcast(inter_host, piece.slot.first(piece.of(data).size()),
                               team().host_of(root));
    };
    const auto unload = [&](Call&, const Piece& piece) {
      if (team().rank() != root) copy_bytes(piece.of(data), piece.slot.data());
    };
    pipeline_.run(call, Piece::count_for(data.size()), {load, exchange, unload});
  }

  void all_gather(Call& call, BytesList outputs, Bytes input) override {
    const auto load = [&](Call&, const Piece& piece) {
      stage(lay_out(piece, outputs).of_ranks[team().rank()].data(), piece.of(input));
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      const std::vector<Bytes> blocks = lay_out(piece, outputs).of_hosts;
      piece.network->all_gather(inter_host, blocks, blocks[piece.network->team().rank()]);
    };
    const auto unload = [&](Call&, const Piece& piece) {
      for (size_t rank = 0; const Bytes& place : lay_out(piece, outputs).of_ranks) {
        copy_bytes(piece.of(outputs[rank++]), place.data());
      }
    };
    pipeline_.run(call, Piece::count_for(total_size(outputs)), {load, exchange, unload});
  }

  // Only a part's sender and receiver know its size. So the ranks of a host first share their
  // sizes, and the leaders find the host with the most to move, which sets the number of pieces.
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override {
    const Ranks& host = team().own_host();
    const int64_t size = team().size();
    const int64_t own_host = team().host_of(team().rank());
    enum Direction : uint8_t { kOut, kIn };
    // The sizes by local rank, direction and remote rank, followed by each host's total.
    std::vector<uint64_t> sizes(host.size() * 2 * size + team().hosts().size());
    const auto entry = [&](int64_t local, Direction direction, int64_t remote) {
      return (local * 2 + direction) * size + remote;
    };
    const auto table_in = [&](const Piece& piece) {
      return std::span(reinterpret_cast<uint64_t*>(piece.slot.data()), sizes.size());
    };
    const auto publish_sizes = [&](Call&, const Piece& piece) {
      for (int64_t rank = 0; rank < size; ++rank) {
        const bool is_remote = team().host_of(rank) != own_host;
        table_in(piece)[entry(local_->team().rank(), kOut, rank)] =
            is_remote ? inputs[rank].size() : 0;
        table_in(piece)[entry(local_->team().rank(), kIn, rank)] =
            is_remote ? outputs[rank].size() : 0;
      }
    };
    const auto share_totals = [&](Call& inter_host, const Piece& piece) {
      const std::span totals = table_in(piece).last(team().hosts().size());
      totals[own_host] = std::accumulate(table_in(piece).begin(), totals.begin(), uint64_t{0});
      const auto parts = equal_parts(std::as_writable_bytes(totals), std::ssize(totals));
      piece.network->all_gather(inter_host, parts, parts[own_host]);
    };
    const auto keep_sizes = [&](Call&, const Piece& piece) {
      std::ranges::copy(table_in(piece), sizes.begin());
    };
    pipeline_.run(call, 1, {publish_sizes, share_totals, keep_sizes});

    std::vector<Bytes> local_outputs;
    std::vector<Bytes> local_inputs;
    for (const int64_t rank : host) {
      local_outputs.push_back(outputs[rank]);
      local_inputs.push_back(inputs[rank]);
    }
    Call on_host{call.waiter, {call.signature.hash, 0}};
    local_->all_to_all(on_host, local_outputs, local_inputs);

    // For each direction and host, the slot has a block, ordered by sender and then by receiver.
    const auto lay_out_direction = [&](const Piece& piece, Direction direction, std::byte* next) {
      Places places{std::vector<Bytes>(size), {}};
      for (const Ranks& remote_host : team().hosts()) {
        std::byte* start = next;
        const size_t receivers = direction == kOut ? remote_host.size() : host.size();
        for (size_t pair = 0; pair < remote_host.size() * host.size(); ++pair) {
          const size_t sender = pair / receivers;
          const size_t receiver = pair % receivers;
          const auto local = static_cast<int64_t>(direction == kOut ? sender : receiver);
          const int64_t remote = remote_host[direction == kOut ? receiver : sender];
          const Bytes place(next, piece.size_of(sizes[entry(local, direction, remote)]));
          if (local == local_->team().rank()) places.of_ranks[remote] = place;
          next += place.size();
        }
        places.of_hosts.emplace_back(start, next);
      }
      return places;
    };
    const auto lay_out_both = [&](const Piece& piece) {
      Places out = lay_out_direction(piece, kOut, piece.slot.data());
      Places in = lay_out_direction(piece, kIn, piece.slot.data() + total_size(out.of_hosts));
      return std::array{std::move(out), std::move(in)};
    };
    const auto load = [&](Call&, const Piece& piece) {
      const auto places = lay_out_both(piece);
      for (size_t rank = 0; const Bytes& place : places[kOut].of_ranks) {
        copy_bytes(place, piece.of(inputs[rank++]).data());
      }
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      const auto places = lay_out_both(piece);
      piece.network->all_to_all(inter_host, places[kIn].of_hosts, places[kOut].of_hosts);
    };
    const auto unload = [&](Call&, const Piece& piece) {
      const auto places = lay_out_both(piece);
      for (size_t rank = 0; const Bytes& place : places[kIn].of_ranks) {
        stage(piece.of(outputs[rank++]).data(), place);
      }
    };
    const uint64_t max_total = std::ranges::max(std::span(sizes).last(team().hosts().size()));
    if (max_total > 0) pipeline_.run(call, Piece::count_for(max_total), {load, exchange, unload});
  }

  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override {
    const TwoStepReduction steps(reduction);
    if (!steps.is_exact()) return Transport::all_reduce(call, data, reduction);
    // The result overwrites the partial result if they have one size, and otherwise follows it.
    const auto result_in = [&](const Piece& piece) {
      const size_t size = piece.of(data).size();
      return piece.slot.subspan(steps.scale == 1 ? 0 : align_up(size * steps.scale), size);
    };
    const auto load = [&](Call& on_host, const Piece& piece) {
      reduce_on_host(on_host, piece.slot.data(), std::array{piece.of(data)}, reduction);
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      const Bytes result = result_in(piece);
      const Bytes partial = piece.slot.first(result.size() * steps.scale);
      const Team& leaders = piece.network->team();
      if (steps.scale == 1 || piece.network->fits_inline(partial.size() * leaders.size())) {
        piece.network->all_reduce(inter_host, partial, steps.partial);
        return steps.finish(result, partial);
      }
      // Gather the results after narrowing them, which halves that traffic.
      const std::vector<Bytes> results = shares_of(result, leaders.size());
      std::vector<Bytes> partials;
      partials.reserve(results.size());
      for (const Bytes& share : results) {
        partials.push_back(partial.subspan(total_size(partials), share.size() * steps.scale));
      }
      piece.network->reduce_scatter(inter_host, partials[leaders.rank()], partials, steps.partial);
      steps.finish(results[leaders.rank()], partials[leaders.rank()]);
      piece.network->all_gather(inter_host, results, results[leaders.rank()]);
    };
    const auto unload = [&](Call&, const Piece& piece) {
      copy_bytes(piece.of(data), result_in(piece).data());
    };
    pipeline_.run(call, Piece::count_for(data.size() * (steps.scale == 1 ? 1 : 3)),
                  {load, exchange, unload});
  }

  void all_reduce_quantized(Call& call, Bytes data, const Reduction& reduction,
                            const Quantization& quantization) override {
    if (pipeline_.network()) quantization.feedback->start(data.size() / sizeof(float));
    const auto load = [&](Call& on_host, const Piece& piece) {
      reduce_on_host(on_host, piece.slot.data(), std::array{piece.of(data)}, reduction);
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      const Bytes part = piece.of(data);
      exchange_quantized(*piece.network, inter_host, piece.slot.first(part.size()), reduction,
                         quantization, (part.data() - data.data()) / sizeof(float));
    };
    const auto unload = [&](Call&, const Piece& piece) {
      copy_bytes(piece.of(data), piece.slot.data());
    };
    pipeline_.run(call, Piece::count_for(data.size()), {load, exchange, unload});
  }

  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override {
    const TwoStepReduction steps(reduction);
    if (!steps.is_exact()) return Transport::reduce(call, data, root, reduction);
    const auto partial_in = [&](const Piece& piece) {
      return piece.slot.first(piece.of(data).size() * steps.scale);
    };
    const auto load = [&](Call& on_host, const Piece& piece) {
      reduce_on_host(on_host, piece.slot.data(), std::array{piece.of(data)}, reduction);
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      piece.network->reduce(inter_host, partial_in(piece), team().host_of(root), steps.partial);
    };
    const auto unload = [&](Call&, const Piece& piece) {
      if (team().rank() == root) steps.finish(piece.of(data), partial_in(piece));
    };
    pipeline_.run(call, Piece::count_for(data.size() * steps.scale), {load, exchange, unload});
  }

  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override {
    const TwoStepReduction steps(reduction);
    if (!steps.is_exact()) return Transport::reduce_scatter(call, output, inputs, reduction);
    const auto load = [&](Call& on_host, const Piece& piece) {
      std::vector<Bytes> parts;
      for (const int64_t rank : team().host_order()) parts.push_back(piece.of(inputs[rank]));
      reduce_on_host(on_host, piece.slot.data(), parts, reduction);
    };
    const auto exchange = [&](Call& inter_host, const Piece& piece) {
      const std::vector<Bytes> blocks = lay_out(piece, inputs, steps.scale).of_hosts;
      piece.network->reduce_scatter(inter_host, blocks[piece.network->team().rank()], blocks,
                                    steps.partial);
    };
    const auto unload = [&](Call&, const Piece& piece) {
      steps.finish(piece.of(output), lay_out(piece, inputs, steps.scale).of_ranks[team().rank()]);
    };
    pipeline_.run(call, Piece::count_for(total_size(inputs) * steps.scale),
                  {load, exchange, unload});
  }

  void finish(Call& call) override { pipeline_.finish(call); }

  GlooPeer gloo_to(int64_t peer, WaitContext* waiter) override {
    std::unique_lock lock(pairs_mutex_);
    Pair& pair = pairs_[peer];
    if (!pair.gloo && waiter != nullptr) {
      lock.unlock();
      const std::lock_guard connecting(pair.connecting);
      const auto [low, high] = std::minmax({team().rank(), peer});
      auto gloo = pair.gloo ? nullptr : Gloo::connect(team().part({low, high}), *waiter);
      lock.lock();
      if (gloo) pair.gloo = std::move(gloo);
    }
    return {pair.gloo.get(), peer > team().rank() ? 1 : 0};
  }

  void on_trouble() override { local_->on_trouble(); }

 private:
  // Gloo's connection to a rank of another host, which is made for their first large message.
  struct Pair {
    std::mutex connecting;
    std::unique_ptr<Gloo> gloo;
  };
  // Where the data of each rank, and of each host, lies in a slot.
  struct Places {
    std::vector<Bytes> of_ranks;
    std::vector<Bytes> of_hosts;
  };

  // Places this piece of each rank's part in the slot, host after host, at `scale` times its size.
  Places lay_out(const Piece& piece, BytesList parts, size_t scale = 1) const {
    Places places{std::vector<Bytes>(parts.size()), {}};
    std::byte* next = piece.slot.data();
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

  // Reduces the concatenated inputs over this host's ranks, into `partial`.
  void reduce_on_host(Call& call, std::byte* partial, BytesList inputs,
                      const Reduction& reduction) {
    const TwoStepReduction steps(reduction);
    Bytes joined = inputs[0];
    Scratch copy;
    if (inputs.size() > 1 || steps.scale > 1) {
      copy = Scratch(total_size(inputs) * steps.scale);
      joined = copy.bytes();
      for (std::byte* next = joined.data(); const Bytes& input : inputs) {
        steps.widen(next, input);
        next += input.size() * steps.scale;
      }
    }
    Reduction on_host = steps.partial;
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

  const std::unique_ptr<Transport> local_;
  HostPipeline pipeline_;
  std::mutex pairs_mutex_;
  std::map<int64_t, Pair> pairs_;
};

}  // namespace

std::unique_ptr<Transport> create_hierarchical_transport(const Team& team, WaitContext& waiter) {
  const Team host = team.part(team.own_host());
  Text why_not;
  auto local = create_shm_transport(host, waiter, why_not);
  const size_t part_size = divide_up(HostPipeline::staging_size(team), host.size());
  auto staging = local ? SharedMemory::share(host, waiter, part_size, 0, why_not) : nullptr;
  if (std::ranges::count(team.all_gather(staging ? "" : "no", waiter), "no") > 0) return nullptr;
  return std::make_unique<HierarchicalTransport>(team, waiter, std::move(local),
                                                 std::move(staging));
}

}  // namespace ddpffi
