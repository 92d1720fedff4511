#include "transport/shm/fifo.h"

#include "transport/pieces.h"

namespace ddpffi {

Fifo::Fifo(Segment& segment, const Team& team)
    : segment_(segment), rank_(team.rank()), link_of_(team.peer_table().size(), -1) {
  for (const int64_t peer : team.others()) {
    link_of_[team.in_group(peer)] = std::ssize(links_);
    links_.push_back({team.in_group(peer), segment.own_event(peer), segment.ring(rank_, peer),
                      segment.ring(peer, rank_), segment.ring_buffer(rank_, peer),
                      segment.ring_buffer(peer, rank_)});
  }
}

std::byte* Fifo::reserve(int64_t peer, size_t size) {
  Link& link = links_[link_of_[peer]];
  const size_t capacity = link.out_buffer.size();
  // A short lap stays in the cache. Only on a contended host does a lap take the whole ring.
  constexpr size_t kUsualLap = 256 << 10;
  const size_t length = align_up(sizeof(Header) + size);
  const size_t offset = link.written & (capacity - 1);
  const bool is_long_lap = offset + length > kUsualLap && contention_.lasts_at(Clock::now());
  const size_t lap = is_long_lap ? capacity : std::min(capacity, kUsualLap);
  const size_t skipped = offset + length > lap ? capacity - offset : 0;
  const auto fits = [&] { return link.written + skipped + length - link.read_by_peer <= capacity; };
  if (!fits()) link.read_by_peer = link.out.read;
  if (!fits()) {
    if (!link.full_since) link.full_since = Clock::now();
    return nullptr;
  }
  if (link.full_since) contention_.note_wait(*link.full_since, Clock::now());
  link.full_since.reset();
  if (lap > link.committed) {
    SharedMemory::commit(link.out_buffer.first(lap));
    link.committed = lap;
  }
  if (skipped > 0) {
    new (&link.out_buffer[offset]) Header{0, true, {}};
    link.written += skipped;
  }
  return &link.out_buffer[link.written & (capacity - 1)] + sizeof(Header);
}

void Fifo::post(int64_t peer, Topic topic, size_t size) {
  Link& link = links_[link_of_[peer]];
  new (&link.out_buffer[link.written & (link.out_buffer.size() - 1)])
      Header{static_cast<uint32_t>(size), false, topic};
  link.written += align_up(sizeof(Header) + size);
  link.out.written = link.written;
  link.event.notify();
}

bool Fifo::has_packets() const {
  return std::ranges::any_of(links_,
                             [](const Link& link) { return link.in.written != link.in.read; });
}

bool Fifo::collect(const std::function<void(int64_t, Topic, Bytes)>& read) {
  bool found_any = false;
  for (Link& link : links_) {
    const size_t capacity = link.in_buffer.size();
    const uint64_t end = link.in.written;
    for (uint64_t position = link.in.read; position != end; found_any = true) {
      const Bytes rest = link.in_buffer.subspan(position & (capacity - 1));
      const Header header = *reinterpret_cast<const Header*>(rest.data());
      if (!header.is_filler)
        read(link.peer, header.topic, rest.subspan(sizeof header, header.size));
      position += header.is_filler ? rest.size() : align_up(sizeof header + header.size);
      link.in.read = position;
      link.event.notify();
    }
  }
  return found_any;
}

}  // namespace ddpffi
