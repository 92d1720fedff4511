// Packets between the ranks of a host, through a ring of shared memory for each direction of each
// pair. Nothing here waits. One thread at a time may use it, but any may call has_packets.
//
// The receiver polls the place of the next packet's header, so that a short packet moves only one
// cache line between the cores.
#pragma once

#include "transport/shm/segment.h"

namespace ddpffi {

class Fifo {
 public:
  // A packet's body starts this many bytes into a cache line. It may hold up to 31 KiB.
  static constexpr size_t kHeaderSize = 8;

  // Peers are numbered as in the whole group.
  Fifo(Segment& segment, const Team& team);

  bool reaches(int64_t peer) const { return link_of_[peer] >= 0; }
  // Returns the memory for the next packet, or null until the peer has read more.
  std::byte* reserve(int64_t peer, size_t size);
  // Sends what was written to the memory that reserve() returned.
  void post(int64_t peer, Topic topic, size_t size);

  bool has_packets() const;
  // Passes each packet that has arrived to `read`. Returns whether there were any.
  bool collect(const std::function<void(int64_t peer, Topic, Bytes)>& read);

  // Notified when a packet arrives, and when a peer has freed space.
  FutexEvent& event() { return segment_.own_event(rank_); }
  Oversubscription oversubscription() const { return segment_.oversubscription(); }

 private:
  // Starts a cache line, which the body of a short packet shares.
  struct alignas(kHeaderSize) Header {
    // Tells a header from the bytes that an earlier lap has left: see stamp_for().
    uint32_t stamp;
    uint16_t size;
    // Marks the rest of the ring as unused.
    bool is_filler;
    Topic topic;
  };
  struct Link {
    int64_t peer;
    FutexEvent& event;
    Segment::Ring& out;
    Segment::Ring& in;
    Bytes out_buffer;
    Bytes in_buffer;
    uint64_t written = 0;
    // A cached copy of `out.read`, so that most packets need not load the peer's cache line.
    uint64_t read_by_peer = 0;
    // How much of the ring is backed by memory.
    size_t committed = 0;
    // Since when the ring has been full, if it is.
    std::optional<Clock::time_point> full_since{};
  };

  static uint32_t stamp_for(uint64_t position);
  static std::atomic_ref<Header> header_at(Bytes buffer, uint64_t position);
  // Writes the header of the next `length` bytes, which makes the receiver read them.
  static void publish(Link& link, Header header, size_t length);

  Segment& segment_;
  const int64_t rank_;
  std::vector<Link> links_;
  Ranks link_of_;
  Contention contention_;
};

}  // namespace ddpffi
