#include "transport/shm/postbox.h"

#include "transport/pieces.h"

namespace ddpffi {

Postbox::Postbox(Board& board, const Team& team)
    : board_(board), rank_(team.rank()), seat_of_(team.roster().size(), -1) {
  for (const int64_t peer : team.others()) {
    seat_of_[team.in_group(peer)] = std::ssize(seats_);
    seats_.push_back({team.in_group(peer), board.own_bell(peer), board.ring(rank_, peer),
                      board.ring(peer, rank_), board.ring_buffer(rank_, peer),
                      board.ring_buffer(peer, rank_)});
  }
}

std::byte* Postbox::reserve(int64_t peer, size_t size) {
  Seat& seat = seats_[seat_of_[peer]];
  const size_t capacity = seat.out_buffer.size();
  if (seat.written == 0) SharedMemory::commit(seat.out_buffer);
  const size_t length = align_up(sizeof(Header) + size);
  const size_t to_end = capacity - (seat.written & (capacity - 1));
  const size_t skipped = to_end < length ? to_end : 0;
  const auto fits = [&] { return seat.written + skipped + length - seat.read_by_peer <= capacity; };
  if (!fits()) seat.read_by_peer = seat.out.read;
  if (!fits()) return nullptr;
  if (skipped > 0) {
    new (&seat.out_buffer[capacity - skipped]) Header{0, true, {}};
    seat.written += skipped;
  }
  return &seat.out_buffer[seat.written & (capacity - 1)] + sizeof(Header);
}

void Postbox::post(int64_t peer, Topic topic, size_t size) {
  Seat& seat = seats_[seat_of_[peer]];
  new (&seat.out_buffer[seat.written & (seat.out_buffer.size() - 1)])
      Header{static_cast<uint32_t>(size), false, topic};
  seat.written += align_up(sizeof(Header) + size);
  seat.out.written = seat.written;
  seat.bell.ring();
}

bool Postbox::has_letters() const {
  return std::ranges::any_of(seats_,
                             [](const Seat& seat) { return seat.in.written != seat.in.read; });
}

bool Postbox::collect(const std::function<void(int64_t, Topic, Bytes)>& read) {
  bool found_any = false;
  for (Seat& seat : seats_) {
    const size_t capacity = seat.in_buffer.size();
    const uint64_t end = seat.in.written;
    for (uint64_t position = seat.in.read; position != end; found_any = true) {
      const Bytes rest = seat.in_buffer.subspan(position & (capacity - 1));
      const Header header = *reinterpret_cast<const Header*>(rest.data());
      if (!header.is_filler)
        read(seat.peer, header.topic, rest.subspan(sizeof header, header.size));
      position += header.is_filler ? rest.size() : align_up(sizeof header + header.size);
      seat.in.read = position;
      seat.bell.ring();
    }
  }
  return found_any;
}

}  // namespace ddpffi
