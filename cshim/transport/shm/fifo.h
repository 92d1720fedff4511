// Letters between the ranks of a host, through a ring of shared memory for each direction of each
// pair. Nothing here waits. One thread at a time may use it, but any may ask has_letters.
#pragma once

#include "transport/shm/board.h"

namespace ddpffi {

class Postbox {
 public:
  // A letter starts so far into a cache line. It may hold up to 31 KiB.
  static constexpr size_t kHeaderSize = 8;

  // Peers are numbered as in the whole group.
  Postbox(Board& board, const Team& team);

  bool reaches(int64_t peer) const { return seat_of_[peer] >= 0; }
  // Room for the next letter, or null until the peer has read more.
  std::byte* reserve(int64_t peer, size_t size);
  // Sends what was written in that room.
  void post(int64_t peer, Topic topic, size_t size);

  bool has_letters() const;
  // Hands over the letters that have come. Returns whether there were any.
  bool collect(const std::function<void(int64_t peer, Topic, Bytes)>& read);

  // Rung when a letter comes, and when a peer has made room.
  Bell& bell() { return board_.own_bell(rank_); }
  Crowding crowding() const { return board_.crowding(); }

 private:
  // Starts a cache line, which a short letter shares with it.
  struct alignas(kHeaderSize) Header {
    uint32_t size;
    // Nothing follows before the end of the ring.
    bool is_filler;
    Topic topic;
  };
  struct Seat {
    int64_t peer;
    Bell& bell;
    Board::Ring& out;
    Board::Ring& in;
    Bytes out_buffer;
    Bytes in_buffer;
    uint64_t written = 0;
    // As last seen, which spares most letters a look at the peer's cache line.
    uint64_t read_by_peer = 0;
  };

  Board& board_;
  const int64_t rank_;
  std::vector<Seat> seats_;
  Ranks seat_of_;
};

}  // namespace ddpffi
