#include "transport/shm/engine.h"

#include "transport/shm/copier.h"

namespace ddpffi {
namespace {

// Small enough to stay in a core's own cache between being written and being read.
constexpr size_t kChunk = 128 << 10;

}  // namespace

std::unique_ptr<ShmEngine> ShmEngine::create(const Team& team, Watch& watch, Text& why_not) {
  auto board = Board::create(team, watch, why_not);
  if (!board) return nullptr;
  // Where ranks share cores, the kernel's copy only adds a round.
  auto peer_memory =
      board->crowded() || team.size() == 1 ? nullptr : PeerMemory::probe(team, watch);
  return std::make_unique<ShmEngine>(team, std::move(board), std::move(peer_memory));
}

// Where ranks share cores, every round costs context switches, so few large ones are better.
ShmEngine::ShmEngine(const Team& team, std::unique_ptr<Board> board,
                     std::unique_ptr<PeerMemory> peer_memory)
    : Transport(team),
      board_(std::move(board)),
      peer_memory_(std::move(peer_memory)),
      peers_(this->team().others()),
      rank_(team.rank()),
      size_(team.size()),
      chunk_(board_->crowded() ? Board::kBufferSize / 2 : kChunk),
      slice_(std::min(board_->box_size(),
                      std::max<size_t>(2 * chunk_ / size_ / kAlignment * kAlignment, 16 << 10))),
      sources_(size_) {}

std::shared_ptr<std::byte> ShmEngine::allocate(Watch& watch, size_t size) {
  Text why_not;
  const auto memory = SharedMemory::share(team(), watch, size, size, why_not);
  if (!memory) return nullptr;
  std::erase_if(allocations_, [](const auto& entry) { return entry.second.memory.expired(); });
  allocations_[memory->part(rank_)] = {++allocation_count_, memory};
  return {memory, memory->part(rank_)};
}

void ShmEngine::send(Watch& watch, int64_t peer, Bytes data) { stream(watch, peer, data, true); }

void ShmEngine::receive(Watch& watch, int64_t peer, Bytes data) {
  stream(watch, peer, data, false);
}

void ShmEngine::stream(Watch& watch, int64_t peer, Bytes data, bool sending) {
  const auto [sender, receiver] = sending ? std::pair(rank_, peer) : std::pair(peer, rank_);
  Board::Ring& ring = board_->ring(sender, receiver);
  const Bytes buffer = board_->ring_buffer(sender, receiver);
  std::atomic<uint64_t>& position = sending ? ring.written : ring.read;
  if (sending && position == 0) SharedMemory::commit(buffer);
  const auto available = [&]() -> size_t {
    const size_t filled = ring.written - ring.read;
    return sending ? buffer.size() - filled : filled;
  };
  const auto missing = [&] { return available() > 0 ? Ranks() : Ranks{peer}; };
  while (!data.empty()) {
    team().health().throw_if_failed();
    board_->bell().wait(
        board_->crowding(), watch, [&] { return available() > 0; },
        [&] { watch.check(team(), Watch::kMissing, missing); });
    // A quarter at a time, so that both sides copy at once.
    const Bytes piece = window(buffer, position % buffer.size(),
                               std::min({available(), data.size(), buffer.size() / 4}));
    if (sending) {
      copy_bytes(piece, data.data());
    } else {
      stage(data.data(), piece);
      claim_lines(piece);
    }
    position += piece.size();
    board_->bell().ring();
    data = data.subspan(piece.size());
  }
}

void ShmEngine::on_trouble() {
  const auto failure = team().health().failure();
  if (failure && failure->code() != DDP_ERROR_CLOSED) board_->mark_failed();
  board_->bell().ring();
}

}  // namespace ddpffi
