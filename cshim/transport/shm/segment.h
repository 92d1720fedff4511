// The staging memory of a group, and the rounds in which ranks take it in turns.
//
// In a round every rank fills its own buffer, raises its flag, waits for all flags, and reads the
// others' buffers. Rounds alternate between two buffers. A rank raises its flag only after it has
// read the round before, so whoever has seen all flags may fill the other buffer at once.
//
// What only one peer reads goes in a box instead. Each pair of ranks swaps its two boxes every
// round, so a rank writes the cache lines that it has just read, which saves their trip back.
#pragma once

#include <array>

#include "transport/shm/bell.h"
#include "transport/shm/shared_memory.h"
#include "transport/transport.h"

namespace ddpffi {

class Board {
 public:
  static constexpr int64_t kMostRanks = 256;
  static constexpr size_t kBufferSize = 1 << 20;
  // Two cache lines, because processors fetch them in pairs.
  static constexpr size_t kLinePair = 128;

  // What travels in the flag's own cache line, at no further cost.
  struct Note {
    Signature signature;
    // Nonzero if the rank offers its memory as it lies, rather than staging it.
    uint64_t offer;
    std::array<std::byte, 32> payload;
  };

  // One direction of a pair's letters. The counts of bytes only ever grow.
  struct Ring {
    alignas(kLinePair) std::atomic<uint64_t> written;
    alignas(kLinePair) std::atomic<uint64_t> read;
  };

  // Every rank calls. Null on all, with the reason, if memory cannot be shared.
  static std::unique_ptr<Board> create(const Team& team, Watch& watch, Text& why_not);
  Board(Team team, std::shared_ptr<SharedMemory> memory, Crowding crowding);

  // Whether ranks outnumber the cores that they may use. The same on all ranks.
  bool crowded() const { return crowding_ != Crowding::kNone; }
  Crowding crowding() const { return crowding_; }

  // What this rank fills for the next round.
  Note& next_note() { return slot(rank_, round_ + 1).note; }
  std::byte* next_buffer() { return committed().buffer(rank_, round_ + 1); }
  // The same memory as inbox(peer), so read each part of that first.
  std::byte* outbox(int64_t peer) { return committed().box(rank_, peer, round_ + 1); }
  size_t box_size() const { return box_size_; }
  // A collective's first round, which also compares the signatures.
  void first_round(Call& call);
  void round(Watch& watch) { round(watch, crowding_); }
  // See Transport.
  bool peers_are_ready();
  // What a rank filled for the round that was last run.
  const Note& note(int64_t rank) { return slot(rank, round_).note; }
  std::byte* buffer(int64_t rank) { return buffer(rank, round_); }
  std::byte* inbox(int64_t peer) { return box(peer, rank_, round_); }

  Ring& ring(int64_t sender, int64_t receiver) { return control(sender).rings[receiver]; }
  Bytes ring_buffer(int64_t sender, int64_t receiver);
  // For rounds, and for one rank's letters.
  Bell& bell() { return control(0).bell; }
  Bell& own_bell(int64_t rank) { return control(rank).own_bell; }

  // Tells peers, sooner than the mesh could, to stop writing into this rank's shared tensors.
  void mark_failed() { control(0).failed = true; }
  bool any_failed() { return control(0).failed; }

 private:
  struct alignas(kLinePair) Slot {
    std::atomic<uint64_t> round;
    Note note;
  };

  // The start of each rank's part. Its two buffers, its boxes and its rings' bytes follow.
  struct alignas(4096) Control {
    std::array<Slot, 2> slots;
    // These two are used in rank 0's part only.
    alignas(kLinePair) Bell bell;
    std::atomic<bool> failed;
    alignas(kLinePair) Bell own_bell;
    // The round that this rank has promised to come to.
    alignas(kLinePair) std::atomic<uint64_t> promised;
    std::array<Ring, kMostRanks> rings;
  };

  static size_t ring_size(int64_t ranks);
  void round(Watch& watch, Crowding crowding);

  // Many subgroups are never used, so the buffers and boxes take memory only when they first are.
  Board& committed() {
    if (!is_committed_) [[unlikely]]
      commit();
    return *this;
  }
  void commit();

  Control& control(int64_t rank) { return *reinterpret_cast<Control*>(memory_->part(rank)); }
  Slot& slot(int64_t rank, uint64_t round) { return control(rank).slots[round % 2]; }
  std::byte* buffer(int64_t rank, uint64_t round) {
    return memory_->part(rank) + sizeof(Control) + round % 2 * kBufferSize;
  }
  std::byte* box(int64_t sender, int64_t receiver, uint64_t round) {
    const auto [owner, other] =
        round % 2 == 0 ? std::pair(sender, receiver) : std::pair(receiver, sender);
    return memory_->part(owner) + sizeof(Control) + 2 * kBufferSize + other * box_size_;
  }

  const Team team_;
  std::shared_ptr<SharedMemory> memory_;
  const int64_t rank_;
  const int64_t size_;
  const Crowding crowding_;
  const size_t box_size_;
  bool is_committed_ = false;
  uint64_t round_ = 0;
};

}  // namespace ddpffi
