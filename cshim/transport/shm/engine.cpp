#include "transport/shm/engine.h"

#include "transport/shm/copier.h"
#include "transport/shm/private_pages.h"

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
  return copy_on_fork({memory->part(rank_), memory->part_size()}, memory);
}

void ShmEngine::on_trouble() {
  const auto failure = team().health().failure();
  if (failure && failure->code() != DDP_ERROR_CLOSED) board_->mark_failed();
  board_->bell().ring();
}

}  // namespace ddpffi
