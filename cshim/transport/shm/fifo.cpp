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

uint32_t Fifo::stamp_for(uint64_t position) {
  return static_cast<uint32_t>(position / kAlignment + 1);
}

std::atomic_ref<Fifo::Header> Fifo::header_at(Bytes buffer, uint64_t position) {
  return std::atomic_ref(*reinterpret_cast<Header*>(&buffer[position & (buffer.size() - 1)]));
}

void Fifo::publish(Link& link, Header header, size_t length) {
  const uint64_t position = std::exchange(link.written, link.written + length);
  // Old data may happen to look like the next header.
  const auto next = header_at(link.out_buffer, link.written);
  if (next.load(std::memory_order_relaxed).stamp == stamp_for(link.written)) {
    next.store({~stamp_for(link.written), 0, false, {}}, std::memory_order_relaxed);
  }
  header.stamp = stamp_for(position);
  header_at(link.out_buffer, position) = header;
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
  // The place of the next header must be free too.
  const uint64_t end = link.written + skipped + length + kAlignment;
  const auto fits = [&] { return end - link.read_by_peer <= capacity; };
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
    link.out.is_in_use = true;
  }
  if (skipped > 0) publish(link, {0, 0, true, {}}, skipped);
  return &link.out_buffer[link.written & (capacity - 1)] + sizeof(Header);
}

void Fifo::post(int64_t peer, Topic topic, size_t size) {
  Link& link = links_[link_of_[peer]];
  publish(link, {0, static_cast<uint16_t>(size), false, topic}, align_up(sizeof(Header) + size));
  link.event.notify();
}

// Another thread may collect meanwhile, and the sender may then reuse the place that this reads.
// The position has changed in that case, so what was read is ignored.
__attribute__((no_sanitize("thread"))) bool Fifo::has_packets() const {
  for (const Link& link : links_) {
    if (!link.in.is_in_use) continue;
    const uint64_t position = link.in.read;
    const std::byte* place = &link.in_buffer[position & (link.in_buffer.size() - 1)];
    const uint32_t stamp =
        __atomic_load_n(&reinterpret_cast<const Header*>(place)->stamp, __ATOMIC_SEQ_CST);
    if (stamp == stamp_for(position) || link.in.read != position) return true;
  }
  return false;
}

bool Fifo::collect(const std::function<void(int64_t, Topic, Bytes)>& read) {
  bool found_any = false;
  for (Link& link : links_) {
    if (!link.in.is_in_use) continue;
    // This covers all that has arrived, but a sender that keeps up cannot hold this thread.
    const uint64_t end = link.in.read + link.in_buffer.size();
    for (uint64_t position = link.in.read; position < end; found_any = true) {
      const Header header = header_at(link.in_buffer, position);
      if (header.stamp != stamp_for(position)) break;
      const Bytes rest = link.in_buffer.subspan(position & (link.in_buffer.size() - 1));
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
