// The loop that every staged collective runs.
#pragma once

#include <cstring>

#include "transport/pieces.h"
#include "transport/shm/engine.h"

namespace ddpffi {

// Some bytes of a message, and where they lie in a buffer or box.
struct Block {
  size_t offset;
  size_t size;
  size_t position;

  Bytes of(Bytes message) const { return window(message, offset, size); }
};

inline bool ShmEngine::first_staged_round(Call& call) {
  board_->next_note().offer = 0;
  board_->first_round(call);
  return std::ranges::none_of(peers_, [&](int64_t peer) { return board_->note(peer).offer != 0; });
}

inline void ShmEngine::later_round(Call& call, size_t index) {
  // A long call may never wait long enough to look around otherwise.
  if (index % 64 == 0) call.watch.look_around();
  board_->round(call.watch);
}

// Moves `step` bytes a round, until the largest `size` of any rank is through. `fill(block)` stages
// for the next round, and `drain(block)` reads the last one. `swap(last, next)` does both.
template <class Fill, class Drain, class Swap>
bool ShmEngine::pipeline(Call& call, size_t size, size_t step, const Fill& fill, const Drain& drain,
                         const Swap& swap) {
  std::memcpy(board_->next_note().payload.data(), &size, sizeof size);
  fill(Block{0, step, 0});
  if (!first_staged_round(call)) return false;
  for (const int64_t peer : peers_) {
    size_t theirs = 0;
    std::memcpy(&theirs, board_->note(peer).payload.data(), sizeof theirs);
    size = std::max(size, theirs);
  }
  size_t start = 0;
  for (size_t index = 1; start + step < size; ++index, start += step) {
    swap(Block{start, step, 0}, Block{start + step, step, 0});
    later_round(call, index);
  }
  drain(Block{start, step, 0});
  return true;
}

// The two take turns on small blocks, so that fetching new input overlaps with fetching the peers'
// lines.
template <class Fill, class Drain>
bool ShmEngine::pipeline(Call& call, size_t size, size_t step, const Fill& fill,
                         const Drain& drain) {
  constexpr size_t kBlock = 8 << 10;
  return pipeline(call, size, step, fill, drain, [&](Block last, Block next) {
    for (size_t position = 0; position < step; position += kBlock) {
      const size_t length = std::min(kBlock, step - position);
      drain(Block{last.offset + position, length, position});
      fill(Block{next.offset + position, length, position});
    }
  });
}

}  // namespace ddpffi
