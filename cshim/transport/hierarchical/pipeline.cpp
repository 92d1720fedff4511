#include "transport/hierarchical/pipeline.h"

#include <numeric>

#include "base/future.h"
#include "transport/pieces.h"

namespace ddpffi {
namespace {

// One slot is being loaded, one unloaded, and one exchanged on each channel.
constexpr size_t kSlots = 4;
// A slot starts with the balance of each local rank's signature.
constexpr size_t kSlotHeaderSize = Segment::kMaxRanks * sizeof(uint64_t);
constexpr size_t kMaxPieceSize = 4 << 20;

// The last term leaves space to align each rank's part of a piece. In all_to_all there is a part
// for each pair of ranks of which one is on this host.
size_t staging_slot_size(const Team& team) {
  return kSlotHeaderSize + kMaxPieceSize + 4 * kAlignment * team.size() * team.own_host().size();
}

}  // namespace

// A leader's exchanges with the other leaders during one run. The destructor waits for all of them.
class HostPipeline::InterHostStage {
 public:
  InterHostStage(HostPipeline& owner, Call& call, const Stage& exchange)
      : owner_(owner), call_{call.waiter, call.signature, call.agreed}, exchange_(exchange) {}
  ~InterHostStage() {
    for (const Future<>& piece : pending_) {
      while (!piece.wait_for(kPollInterval)) {
      }
    }
  }

  void start(const Piece& piece) {
    if (piece.index == 0) begin(piece);
    if (piece.count == 1 || !hosts_agree_) return;
    Future<> done;
    auto exchange = [this, piece, waiter = call_.waiter]() mutable {
      try {
        waiter.poll_failures();
        Call call{waiter, call_.signature, true};
        exchange_(call, piece);
      } catch (...) {
        // Fail the group now, since the leader's own thread may be waiting for its host's ranks.
        throw owner_.team_.peer_table().fail(current_error());
      }
    };
    owner_.inter_host_threads_[piece.index % kChannels].add(done.package(exchange));
    pending_.push_back(std::move(done));
  }

  // Waits for the oldest pending piece. Returns whether the hosts' signatures agree.
  bool await() {
    if (pending_.empty()) return hosts_agree_;
    while (!pending_[0].wait_for(kPollInterval)) call_.waiter.poll_failures();
    pending_[0].get();
    pending_.pop_front();
    return true;
  }

  // Tells the other hosts that the signatures of this host's ranks disagree.
  void refuse() {
    Call refused{call_.waiter, {}};
    if (hosts_agree_) owner_.network_[0]->barrier(refused);
  }

 private:
  // Compares the hosts' signatures. A call's only piece is exchanged here too, since it needs no
  // other thread and may travel as the comparison's inline payload.
  void begin(const Piece& first) {
    const std::span balances = owner_.balances(first);
    call_.signature.balance = std::accumulate(balances.begin(), balances.end(), uint64_t{0});
    try {
      if (first.count == 1) return exchange_(call_, first);
      if (!call_.agreed) first.network->barrier(call_);
    } catch (const Disagreement&) {
      hosts_agree_ = false;
    }
  }

  HostPipeline& owner_;
  Call call_;
  const Stage& exchange_;
  bool hosts_agree_ = true;
  std::deque<Future<>> pending_;
};

size_t HostPipeline::staging_size(const Team& team) { return kSlots * staging_slot_size(team); }

HostPipeline::HostPipeline(const Team& team, WaitContext& waiter, Transport& local,
                           std::shared_ptr<SharedMemory> staging)
    : team_(team), local_(local), staging_(std::move(staging)) {
  if (local.team().rank() != 0) return;
  network_[0] = std::make_unique<NetworkTransport>(team.part(team.leaders()), waiter, true);
  network_[1] = network_[0]->second_channel();
}

// There must be enough pieces to overlap the stages, each large enough to hide the network's
// latency.
size_t Piece::count_for(size_t size) {
  return std::max<size_t>(1, divide_up(size, std::clamp<size_t>(size / 8, 1 << 20, kMaxPieceSize)));
}

Bytes Piece::of(Bytes whole) const {
  return share_of(whole, static_cast<int64_t>(index), static_cast<int64_t>(count));
}

size_t Piece::size_of(size_t whole) const {
  const size_t full = align_up(divide_up(whole, count));
  return std::min(full, whole - std::min(whole, full * index));
}

Piece HostPipeline::piece_at(size_t index, size_t count) const {
  const size_t size = staging_slot_size(team_);
  const Bytes slot(staging_->part(0) + (pieces_passed_ + index) % kSlots * size, size);
  return {index, count, slot.subspan(kSlotHeaderSize), network_[index % kChannels].get()};
}

std::span<uint64_t> HostPipeline::balances(const Piece& piece) const {
  return {reinterpret_cast<uint64_t*>(piece.slot.data() - kSlotHeaderSize),
          team_.own_host().size()};
}

// Each barrier of the host's ranks lets one piece be exchanged, and an earlier one be unloaded. If
// the hosts disagree, the leader spoils its signature in the barrier before the first unloading, so
// that every rank throws Disagreement with nothing written.
void HostPipeline::run(Call& call, size_t count, const Stages& stages) {
  // Small calls touch only a few pages of the staging buffer, so they do not commit all of it.
  if (count > 1 && !std::exchange(staging_is_committed_, true)) {
    SharedMemory::commit({staging_->part(local_.team().rank()), staging_->part_size()});
  }
  Call on_host{
      .waiter = call.waiter, .signature = {call.signature.hash, 0}, .awaits_network = true};
  const size_t lag = std::min(count, kChannels);
  std::optional<InterHostStage> inter_host;
  if (network_[0]) inter_host.emplace(*this, call, stages.exchange);
  try {
    balances(piece_at(0, count))[local_.team().rank()] = call.signature.balance;
    for (size_t index = 0; index < count + lag; ++index) {
      if (index < count && stages.load) stages.load(on_host, piece_at(index, count));
      if (inter_host && index >= lag && !inter_host->await()) on_host.signature = {};
      local_.barrier(on_host);
      // The leader comes to the second barrier only once it has heard from the other hosts.
      if (index == 1) call.waiter.note_arrival();
      if (inter_host && index < count) inter_host->start(piece_at(index, count));
      if (index >= lag && stages.unload) stages.unload(on_host, piece_at(index - lag, count));
    }
  } catch (const Disagreement&) {
    if (inter_host) inter_host->refuse();
    throw;
  } catch (...) {
    // Failing the group ends the pending exchanges, which use the caller's stack.
    throw team_.peer_table().fail(current_error());
  }
  pieces_passed_ += count;
  call.agreed = true;
}

}  // namespace ddpffi
