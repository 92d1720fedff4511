// The staging memory of a group, and the rounds in which ranks write and read it.
//
// In a round every rank fills its own buffer, raises its flag, waits for all flags, and reads the
// others' buffers. Rounds alternate between two buffers. A rank raises its flag only after it has
// read the round before, so whoever has seen all flags may fill the other buffer at once.
//
// What only one peer reads goes in a pair buffer instead. Each pair of ranks swaps its two every
// round, so a rank writes the cache lines that it has just read, and they need not move twice.
#pragma once

#include <array>

#include "transport/shm/contention.h"
#include "transport/shm/futex_event.h"
#include "transport/shm/shared_memory.h"
#include "transport/transport.h"

namespace ddpffi {

class Segment {
 public:
  static constexpr int64_t kMaxRanks = 256;
  // Two cache lines, because processors fetch them in pairs.
  static constexpr size_t kLinePair = 128;

  // This shares the flag's cache line, so reading it costs nothing more.
  struct SlotHeader {
    Signature signature;
    // Nonzero if the rank lets the peers access its memory directly, instead of staging it.
    uint32_t direct;
    // Nonzero if the rank asks for large rounds: see is_contended().
    uint32_t is_contended;
    std::array<std::byte, 32> payload;
  };

  // One direction of a pair's FIFO.
  struct Ring {
    // Until this is set, the receiver does not touch the buffer, which would take a page.
    alignas(kLinePair) std::atomic<bool> is_in_use;
    // Counts bytes, and never wraps.
    alignas(kLinePair) std::atomic<uint64_t> read;
  };

  // Every rank calls. Null on all, with the reason, if memory cannot be shared.
  static std::unique_ptr<Segment> create(const Team& team, WaitContext& waiter, Text& why_not);
  Segment(Team team, std::shared_ptr<SharedMemory> memory, Oversubscription oversubscription);

  // Whether ranks outnumber the cores that they may use. The same on all ranks.
  bool oversubscribed() const { return oversubscription_ != Oversubscription::kNone; }
  Oversubscription oversubscription() const { return oversubscription_; }

  // Whether, as of the last round, other programs often take some rank's core in the middle of a
  // call. Each round may then cost a time slice. The same on all ranks.
  bool is_contended();

  size_t buffer_size() const { return buffer_size_; }
  // Call these before filling that many bytes of each such buffer. They take memory only then.
  void reserve_buffers(size_t size) {
    if (size > reserved_) [[unlikely]]
      reserve(reserved_, size, 0, buffer_size_, 2);
  }
  void reserve_pair_buffers(size_t size) {
    if (size > pairs_reserved_) [[unlikely]]
      reserve(pairs_reserved_, size, 2 * buffer_size_, pair_buffer_size_, size_);
  }

  // What this rank fills for the next round.
  SlotHeader& next_header() { return slot(rank_, round_ + 1).header; }
  std::byte* next_buffer() { return buffer(rank_, round_ + 1); }
  // This is the same memory as recv_buffer(peer), so read each part before overwriting it.
  std::byte* send_buffer(int64_t peer) { return pair_buffer(rank_, peer, round_ + 1); }
  size_t pair_buffer_size() const { return pair_buffer_size_; }
  // A collective's first round, which also compares the signatures.
  void first_round(Call& call);
  // A round of a call that all ranks are in.
  void round(WaitContext& waiter);
  // See Transport.
  bool peers_are_ready();
  // Returns the number of the next round, which this rank will enter soon.
  uint64_t promise_round();
  // What a rank filled for the round that was last run.
  const SlotHeader& header(int64_t rank) { return slot(rank, round_).header; }
  std::byte* buffer(int64_t rank) { return buffer(rank, round_); }
  std::byte* recv_buffer(int64_t peer) { return pair_buffer(peer, rank_, round_); }

  Ring& ring(int64_t sender, int64_t receiver) { return control(sender).rings[receiver]; }
  Bytes ring_buffer(int64_t sender, int64_t receiver);
  // The first is for rounds, and the second for one rank's packets.
  FutexEvent& event() { return control(0).event; }
  FutexEvent& own_event(int64_t rank) { return control(rank).own_event; }

  // Tells peers, sooner than the mesh could, to stop writing into this rank's shared tensors.
  void mark_failed() { control(0).failed = true; }
  bool any_failed() { return control(0).failed; }

 private:
  struct alignas(kLinePair) Slot {
    std::atomic<uint64_t> round;
    SlotHeader header;
  };

  // The start of each rank's part. Its two buffers, its pair buffers and its rings' bytes follow.
  struct alignas(4096) Control {
    std::array<Slot, 2> slots;
    // These two are used in rank 0's part only.
    alignas(kLinePair) FutexEvent event;
    std::atomic<bool> failed;
    alignas(kLinePair) FutexEvent own_event;
    // The round that this rank has promised to enter. See peers_are_ready().
    alignas(kLinePair) std::atomic<uint64_t> promised;
    std::array<Ring, kMaxRanks> rings;
  };

  static size_t buffer_size_for(int64_t ranks);
  static size_t ring_size(int64_t ranks);
  void round(WaitContext& waiter, Oversubscription oversubscription);

  void reserve(size_t& reserved, size_t size, size_t offset, size_t capacity, int64_t count);

  Control& control(int64_t rank) { return *reinterpret_cast<Control*>(memory_->part(rank)); }
  Slot& slot(int64_t rank, uint64_t round) { return control(rank).slots[round % 2]; }
  std::byte* buffer(int64_t rank, uint64_t round) {
    return memory_->part(rank) + sizeof(Control) + round % 2 * buffer_size_;
  }
  std::byte* pair_buffer(int64_t sender, int64_t receiver, uint64_t round) {
    const auto [owner, other] =
        round % 2 == 0 ? std::pair(sender, receiver) : std::pair(receiver, sender);
    return memory_->part(owner) + sizeof(Control) + 2 * buffer_size_ + other * pair_buffer_size_;
  }

  const Team team_;
  std::shared_ptr<SharedMemory> memory_;
  const int64_t rank_;
  const int64_t size_;
  const Oversubscription oversubscription_;
  const size_t buffer_size_;
  const size_t pair_buffer_size_;
  // The first page of a buffer is backed when it is touched.
  size_t reserved_ = 4 << 10;
  size_t pairs_reserved_ = reserved_;
  Contention contention_;
  // Private copies of what this rank has published, since a peer's read can take that cache line.
  std::atomic<uint64_t> round_{0};
  std::atomic<uint64_t> promised_{0};
};

}  // namespace ddpffi
