#include "transport/two_level/two_level.h"

#include <future>
#include <numeric>

#include "transport/pieces.h"

namespace ddpffi {
namespace {

// One for each stage.
constexpr size_t kRooms = 3;
// A room starts with a place for each rank's balance.
constexpr size_t kRoomHeader = Board::kMostRanks * sizeof(uint64_t);

}  // namespace

// A leader's exchanges with the other leaders during one pipeline. None outlasts this.
class TwoLevelTransport::Crossing {
 public:
  Crossing(TwoLevelTransport& owner, Call& call, const Stage& cross)
      : owner_(owner),
        watch_(call.watch),
        call_{watch_, call.signature, call.agreed},
        cross_(cross) {}
  Crossing(const Crossing&) = delete;
  Crossing& operator=(const Crossing&) = delete;
  ~Crossing() {
    if (pending_.valid()) pending_.wait();
  }

  void start(const Piece& piece) {
    if (piece.index == 0) {
      const std::span balances = owner_.balances(piece);
      call_.signature.balance = std::accumulate(balances.begin(), balances.end(), uint64_t{0});
    }
    has_begun_ = true;
    const auto task = std::make_shared<std::packaged_task<void()>>([this, piece] {
      try {
        cross_(call_, piece);
      } catch (const Disagreement&) {
        throw;
      } catch (...) {
        // At once, since the leader itself may be waiting for its host.
        throw owner_.team().roster().fail(current_error());
      }
    });
    std::future<void> result = task->get_future();
    if (piece.count == 1) {
      (*task)();
    } else {
      owner_.crosser_.post([task] { (*task)(); });
    }
    pending_ = std::move(result);
  }

  // Returns whether the hosts agree.
  bool await(Watch& watch) {
    if (!pending_.valid()) return true;
    while (pending_.wait_for(kPollInterval) != std::future_status::ready) watch.look_around();
    try {
      pending_.get();
      return true;
    } catch (const Disagreement&) {
      return false;
    }
  }

  // The ranks of this host disagree, and the other hosts must hear so.
  void refuse(Watch& watch) {
    Call refused{watch, {}};
    if (!has_begun_) owner_.across_->barrier(refused);
  }

 private:
  TwoLevelTransport& owner_;
  Watch watch_;
  Call call_;
  const Stage& cross_;
  bool has_begun_ = false;
  std::future<void> pending_;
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
      across_(std::move(across)) {}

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
  return {index, count, room.subspan(kRoomHeader)};
}

std::span<uint64_t> TwoLevelTransport::balances(const Piece& piece) const {
  return {reinterpret_cast<uint64_t*>(piece.room.data() - kRoomHeader), team().own_host().size()};
}

// One barrier of the host's ranks ends a stage of three pieces. The second also brings them the
// leaders' verdict on the call, before anything is unloaded.
void TwoLevelTransport::pipeline(Call& call, size_t count, const Stages& stages) {
  if (!std::exchange(dock_is_committed_, true)) {
    SharedMemory::commit({dock_->part(local_->team().rank()), dock_->part_size()});
  }
  Call on_host{.watch = call.watch, .signature = {call.signature.hash, 0}, .awaits_network = true};
  std::optional<Crossing> crossing;
  if (across_) crossing.emplace(*this, call, stages.cross);
  try {
    balances(piece_at(0, count))[local_->team().rank()] = call.signature.balance;
    for (size_t index = 0; index <= count; ++index) {
      if (index < count && stages.load) stages.load(on_host, piece_at(index, count));
      if (crossing && !crossing->await(call.watch)) on_host.signature = {};
      local_->barrier(on_host);
      if (crossing && index < count) crossing->start(piece_at(index, count));
      if (index > 0 && stages.unload) stages.unload(on_host, piece_at(index - 1, count));
    }
  } catch (const Disagreement&) {
    if (crossing) crossing->refuse(call.watch);
    throw;
  } catch (...) {
    // This ends the crossing, which uses the caller's stack.
    throw team().roster().fail(current_error());
  }
  pieces_passed_ += count;
  call.agreed = true;
}

void TwoLevelTransport::finish(Call& call) {
  if (across_) across_->finish(call);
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
  pair_with(peer, watch).exchange(watch, {}, {{peer > team().rank() ? 1 : 0, data}});
}

void TwoLevelTransport::receive(Watch& watch, int64_t peer, Bytes data) {
  pair_with(peer, watch).exchange(watch, {{peer > team().rank() ? 1 : 0, data}}, {});
}

void TwoLevelTransport::on_trouble() {
  local_->on_trouble();
  if (across_) across_->on_trouble();
  for (const std::lock_guard lock(pairs_mutex_); const auto& [peer, pair] : pairs_) {
    if (pair.gloo) pair.gloo->wake();
  }
}

}  // namespace ddpffi
