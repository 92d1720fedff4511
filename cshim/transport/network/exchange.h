// The sends and receives of one operation of a collective. Small buffers travel on the links, and
// the others on Gloo.
//
// Receives and small sends start before the ranks have compared their calls, which saves a trip.
// Nothing is written until the calls are known to agree. If they do not, the next exchange has
// another epoch, so that it matches nothing of this one's.
#pragma once

#include <deque>

#include "transport/network/gloo.h"

namespace ddpffi {

// Up to this size, Gloo's threads and its round trip cost more than a link's copies do.
inline constexpr size_t kMaxOnLink = 128 << 10;

class Exchange {
 public:
  using Id = size_t;
  // What a rank passes on is matched apart from what it sends first, so the two may interleave.
  enum Stage : uint8_t { kFirst, kPassedOn };

  // What lasts from one exchange to the next.
  struct Route {
    // How many bytes a rank should ask several peers for at once, to keep its link busy. More would
    // only fill the switch's queue, where packets are lost.
    size_t window() const;

    std::shared_ptr<Gloo> gloo;
    Gloo::Channel channel;
    uint64_t epoch = 0;
    // Gloo may still be sending bytes of the present call.
    bool has_sent_on_gloo = false;
    // How fast recent large exchanges have received, in bytes a microsecond.
    std::optional<double> rate{};
  };

  // Gloo sends a buffer only once its receive is posted, so a `window` limits the bytes on their
  // way to this rank. No receive may then depend on what this rank does after a later one.
  Exchange(Route& route, WaitContext& waiter, size_t window = SIZE_MAX)
      : route_(route), waiter_(waiter), window_(window) {}

  // Both ends give a buffer the same size, which may be 0. They post a pair's buffers of one stage
  // in the same order, and wait for the small ones in the order in which those were sent.
  Id receive(int64_t peer, Bytes data, Stage stage = kFirst) {
    return add({false, peer, stage, data});
  }
  Id send(int64_t peer, Bytes data, Stage stage = kFirst) { return add({true, peer, stage, data}); }
  // The same in pieces of `step` bytes, whose ids count up from the one returned.
  Id receive_pieces(int64_t peer, Bytes data, size_t step);
  Id send_pieces(int64_t peer, Bytes data, size_t step);
  // Call this once, before any wait. `compare` compares the ranks' calls, and may be null.
  void start(const std::function<void()>& compare);

  void wait(Id id);
  void wait_all();
  // Waits for a receive and returns its bytes, which may lie elsewhere than in its buffer. They
  // last until the exchange ends.
  const std::byte* read(Id id) { return read(transfers_[id]); }

 private:
  struct Transfer {
    bool is_send;
    int64_t peer;
    Stage stage;
    Bytes data;
    bool has_ended = data.empty();
    std::unique_ptr<GlooTransfer> on_gloo{};
    // For a buffer on a link: the mark of a send, or the message of a receive.
    uint64_t mark = 0;
    std::string message{};
  };

  const Team& team() const { return route_.gloo->team(); }
  Id add(Transfer transfer);
  bool fits_on_link(const Transfer& transfer) const;
  void post_on_gloo(Transfer& transfer);
  const std::byte* read(Transfer& transfer);
  void post_receives();
  void wait_on_gloo(Transfer& transfer);
  void post_send(Transfer& transfer, Mesh::Flush flush);
  void receive_from_link(Transfer& transfer);

  Route& route_;
  WaitContext& waiter_;
  const size_t window_;
  std::deque<Transfer> transfers_;
  // The receives on Gloo. Those before `posted_` are posted, and `in_flight_` of their bytes have
  // not been waited for.
  std::vector<Transfer*> large_receives_;
  size_t posted_ = 0;
  size_t oldest_ = 0;
  size_t in_flight_ = 0;
  bool has_started_ = false;
  // The bytes to receive on Gloo, and since when they could come.
  size_t expected_ = 0;
  Clock::time_point start_;
};

}  // namespace ddpffi
