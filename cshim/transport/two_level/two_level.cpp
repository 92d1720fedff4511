#include "transport/two_level/two_level.h"

#include <future>
#include <numeric>

#include "transport/pieces.h"

namespace ddpffi {
namespace {

// For loading, for unloading, and for each lane.
constexpr size_t kRooms = 4;
// A room starts with a place for each rank's balance.
constexpr size_t kRoomHeader = Board::kMostRanks * sizeof(uint64_t);

}  // namespace

// A leader's exchanges with the other leaders during one pipeline. None outlasts this.
class TwoLevelTransport::Crossing {
 public:
  Crossing(TwoLevelTransport& owner, Call& call, const Stage& cross)
      : owner_(owner), call_{call.watch, call.signature, call.agreed}, cross_(cross) {}
  Crossing(const Crossing&) = delete;
  Crossing& operator=(const Crossing&) = delete;
  ~Crossing() {
    for (const std::future<void>& crossed : pending_) crossed.wait();
  }

  void start(const Piece& piece) {
    if (piece.index == 0) begin(piece);
    if (piece.count == 1 || !hosts_agree_) return;
    const auto task =
        std::make_shared<std::packaged_task<void()>>([this, piece, watch = call_.watch]() mutable {
          try {
            watch.look_around();
            Call call{watch, call_.signature, true};
            cross_(call, piece);
          } catch (...) {
            // At once, since the leader itself may be waiting for its host.
            throw owner_.team().roster().fail(current_error());
          }
        });
    std::future<void> crossed = task->get_future();
    owner_.crossers_[piece.index % kLanes].post([task] { (*task)(); });
    pending_.push_back(std::move(crossed));
  }

  // For the oldest piece. Returns whether the hosts agree.
  bool await() {
    if (pending_.empty()) return hosts_agree_;
    while (pending_[0].wait_for(kPollInterval) != std::future_status::ready)
      call_.watch.look_around();
    std::future<void> crossed = std::move(pending_[0]);
    pending_.pop_front();
    crossed.get();
    return true;
  }

  // The ranks of this host disagree, and the other hosts must hear so.
  void refuse() {
    Call refused{call_.watch, {}};
    if (hosts_agree_) owner_.across_[0]->barrier(refused);
  }

 private:
  // A lone piece needs no other thread, and may ride with the signatures.
  void begin(const Piece& first) {
    const std::span balances = owner_.balances(first);
    call_.signature.balance = std::accumulate(balances.begin(), balances.end(), uint64_t{0});
    try {
      if (first.count == 1) return cross_(call_, first);
      if (!call_.agreed) first.across->barrier(call_);
    } catch (const Disagreement&) {
      hosts_agree_ = false;
    }
  }

  TwoLevelTransport& owner_;
  Call call_;
  const Stage& cross_;
  bool hosts_agree_ = true;
  std::deque<std::future<void>> pending_;
};

std::unique_ptr<TwoLevelTransport> TwoLevelTransport::create(const Team& team, Watch& watch) {
  const Team host = team.part(team.own_host());
  Text why_not;
  auto local = ShmEngine::create(host, watch, why_not);
  auto dock = local ? SharedMemory::share(
                          host, watch, divide_up(kRooms * room_size(team), host.size()), 0, why_not)
                    : nullptr;
  if (std::ranges::count(team.all_gather(dock ? "" : "no", watch), "no") > 0) return nullptr;
  Ranks leaders;
  for (const Ranks& ranks : team.hosts()) leaders.push_back(ranks[0]);
  auto across = host.rank() == 0
                    ? std::make_unique<NetworkTransport>(team.part(leaders), watch, true)
                    : nullptr;
  return std::make_unique<TwoLevelTransport>(team, std::move(local), std::move(dock),
                                             std::move(across));
}

TwoLevelTransport::TwoLevelTransport(const Team& team, std::unique_ptr<ShmEngine> local,
                                     std::shared_ptr<SharedMemory> dock,
                                     std::unique_ptr<NetworkTransport> across)
    : Transport(team),
      local_(std::move(local)),
      dock_(std::move(dock)),
      across_{std::move(across)} {
  if (across_[0]) across_[1] = across_[0]->second_lane();
}

// Rounding adds to each rank's part, and in all_to_all to those of each pair with an end here.
size_t TwoLevelTransport::room_size(const Team& team) {
  return kRoomHeader + kLargestPiece + 4 * kAlignment * team.size() * team.own_host().size();
}

// Enough to overlap the stages, and large enough to hide the network's latency.
size_t TwoLevelTransport::count_pieces(size_t size) {
  return std::max<size_t>(1, divide_up(size, std::clamp<size_t>(size / 8, 1 << 20, kLargestPiece)));
}

Bytes TwoLevelTransport::Piece::of(Bytes whole) const {
  return share_of(whole, static_cast<int64_t>(index), static_cast<int64_t>(count));
}

size_t TwoLevelTransport::Piece::size_of(size_t whole) const {
  const size_t full = align_up(divide_up(whole, count));
  return std::min(full, whole - std::min(whole, full * index));
}

TwoLevelTransport::Piece TwoLevelTransport::piece_at(size_t index, size_t count) const {
  const size_t size = room_size(team());
  const Bytes room(dock_->part(0) + (pieces_passed_ + index) % kRooms * size, size);
  return {index, count, room.subspan(kRoomHeader), across_[index % kLanes].get()};
}

std::span<uint64_t> TwoLevelTransport::balances(const Piece& piece) const {
  return {reinterpret_cast<uint64_t*>(piece.room.data() - kRoomHeader), team().own_host().size()};
}

// Each barrier of the host's ranks lets one piece cross, and an earlier one be unloaded. The one
// before the first unloading also brings them the leaders' verdict on the call.
void TwoLevelTransport::pipeline(Call& call, size_t count, const Stages& stages) {
  // Small calls touch only a few pages of it.
  if (count > 1 && !std::exchange(dock_is_committed_, true)) {
    SharedMemory::commit({dock_->part(local_->team().rank()), dock_->part_size()});
  }
  Call on_host{.watch = call.watch, .signature = {call.signature.hash, 0}, .awaits_network = true};
  const size_t lag = std::min(count, kLanes);
  std::optional<Crossing> crossing;
  if (across_[0]) crossing.emplace(*this, call, stages.cross);
  try {
    balances(piece_at(0, count))[local_->team().rank()] = call.signature.balance;
    for (size_t index = 0; index < count + lag; ++index) {
      if (index < count && stages.load) stages.load(on_host, piece_at(index, count));
      if (crossing && index >= lag && !crossing->await()) on_host.signature = {};
      local_->barrier(on_host);
      if (crossing && index < count) crossing->start(piece_at(index, count));
      if (index >= lag && stages.unload) stages.unload(on_host, piece_at(index - lag, count));
    }
  } catch (const Disagreement&) {
    if (crossing) crossing->refuse();
    throw;
  } catch (...) {
    // This ends the crossing, which uses the caller's stack.
    throw team().roster().fail(current_error());
  }
  pieces_passed_ += count;
  call.agreed = true;
}

void TwoLevelTransport::finish(Call& call) {
  if (across_[0]) across_[0]->finish(call);
}

Gloo& TwoLevelTransport::pair_with(int64_t peer, Watch& watch) {
  std::unique_lock lock(pairs_mutex_);
  Pair& pair = pairs_[peer];
  lock.unlock();
  const std::lock_guard connecting(pair.connecting);
  if (!pair.gloo) {
    const auto [low, high] = std::minmax({team().rank(), peer});
    std::unique_ptr<Gloo> gloo = Gloo::connect(team().part({low, high}), watch);
    lock.lock();
    pair.gloo = std::move(gloo);
  }
  return *pair.gloo;
}

void TwoLevelTransport::send(Watch& watch, int64_t peer, Bytes data) {
  pair_with(peer, watch)
      .exchange(watch, Gloo::kMessages, {}, {{peer > team().rank() ? 1 : 0, data}});
}

void TwoLevelTransport::receive(Watch& watch, int64_t peer, Bytes data) {
  pair_with(peer, watch)
      .exchange(watch, Gloo::kMessages, {{peer > team().rank() ? 1 : 0, data}}, {});
}

void TwoLevelTransport::on_trouble() {
  local_->on_trouble();
  if (across_[0]) across_[0]->on_trouble();
  for (const std::lock_guard lock(pairs_mutex_); const auto& [peer, pair] : pairs_) {
    if (pair.gloo) pair.gloo->wake();
  }
}

}  // namespace ddpffi
