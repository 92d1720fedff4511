#include "transport/network/exchange.h"

#include "control/agreement.h"
#include "transport/pieces.h"

namespace ddpffi {

size_t Exchange::Route::window() const {
  constexpr double kRateOf16Gbit = 2000;
  // The time for which a request waits behind this rank's own data, in microseconds.
  constexpr double kTimeInQueue = 16000;
  const auto round_trip =
      static_cast<double>(gloo->team().peer_table().mesh().longest_round_trip().count());
  const double seen = rate.value_or(kRateOf16Gbit);
  const double queued = std::clamp<double>(seen * kTimeInQueue, 512 << 10, 3 << 20);
  // With twice what was seen, a rate that the window had held down can grow.
  return static_cast<size_t>(std::min<double>(queued + 2 * seen * round_trip, 16 << 20));
}

// A link's messages have one order, so only one series of collectives can use the links.
bool Exchange::fits_on_link(const Transfer& transfer) const {
  return route_.channel == Gloo::kFirstCollective && transfer.data.size() <= kMaxOnLink;
}

Exchange::Id Exchange::add(Transfer added) {
  Transfer& transfer = transfers_.emplace_back(std::move(added));
  if (!transfer.has_ended && !transfer.is_send && !fits_on_link(transfer)) {
    large_receives_.push_back(&transfer);
    post_receives();
  }
  if (!transfer.has_ended && transfer.is_send && has_started_) post_send(transfer, Mesh::kNow);
  return transfers_.size() - 1;
}

Exchange::Id Exchange::receive_pieces(int64_t peer, Bytes data, size_t step) {
  const Id first = transfers_.size();
  for (const Bytes piece : pieces_of(data, step)) receive(peer, piece);
  return first;
}

Exchange::Id Exchange::send_pieces(int64_t peer, Bytes data, size_t step) {
  const Id first = transfers_.size();
  for (const Bytes piece : pieces_of(data, step)) send(peer, piece);
  return first;
}

void Exchange::post_on_gloo(Transfer& transfer) {
  const auto channel = static_cast<Gloo::Channel>(route_.channel + uint8_t{transfer.stage});
  transfer.on_gloo =
      route_.gloo->post(transfer.is_send, transfer.peer, channel, route_.epoch, transfer.data);
  if (transfer.is_send) route_.has_sent_on_gloo = true;
}

void Exchange::post_receives() {
  for (; posted_ < large_receives_.size() && in_flight_ < window_; ++posted_) {
    post_on_gloo(*large_receives_[posted_]);
    in_flight_ += large_receives_[posted_]->data.size();
    expected_ += large_receives_[posted_]->data.size();
  }
}

void Exchange::wait_on_gloo(Transfer& transfer) {
  route_.gloo->wait(*transfer.on_gloo, waiter_, WaitContext::kData, {transfer.peer});
  transfer.on_gloo.reset();
  transfer.has_ended = true;
  if (transfer.is_send) return;
  in_flight_ -= transfer.data.size();
  post_receives();
}

// The epoch goes after the data, so that the data stays aligned.
void Exchange::post_send(Transfer& transfer, Mesh::Flush flush) {
  if (!fits_on_link(transfer)) return post_on_gloo(transfer);
  const std::string_view data(reinterpret_cast<char*>(transfer.data.data()), transfer.data.size());
  transfer.mark = team().peer_table().send(team().in_group(transfer.peer), Topic::kPart,
                                           {data, encode(route_.epoch)}, flush);
}

void Exchange::start(const std::function<void()>& compare) {
  has_started_ = true;
  const auto post_sends = [&](bool on_links, Mesh::Flush flush) {
    for (Transfer& each : transfers_) {
      if (each.is_send && !each.has_ended && fits_on_link(each) == on_links) post_send(each, flush);
    }
  };
  // In a pair, the comparison's first message goes to the same peer, so one write can carry both.
  post_sends(true, compare && team().size() == 2 ? Mesh::kWithNext : Mesh::kNow);
  try {
    if (compare) compare();
  } catch (const Disagreement&) {
    throw;
  } catch (...) {
    throw route_.gloo->fail(current_error());
  }
  start_ = Clock::now();
  post_sends(false, Mesh::kNow);
}

void Exchange::receive_from_link(Transfer& transfer) {
  const std::string epoch = encode(route_.epoch);
  do {
    transfer.message = std::move(team().receive({transfer.peer}, Topic::kPart, waiter_)[0].body);
  } while (!transfer.message.ends_with(epoch));
  const size_t size = transfer.message.size() - epoch.size();
  if (size == transfer.data.size()) return;
  const int64_t sender = team().in_group(transfer.peer);
  throw Error(DDP_ERROR_MISMATCH,
              {name_rank(sender), " sent ", size, " bytes where ", transfer.data.size(),
               " were expected, so the ranks' calls do not match"},
              {sender});
}

const std::byte* Exchange::read(Transfer& transfer) {
  try {
    // The earlier receives make room in the window.
    while (!transfer.is_send && !transfer.has_ended && !fits_on_link(transfer) &&
           posted_ < large_receives_.size()) {
      if (Transfer& oldest = *large_receives_[oldest_++]; oldest.on_gloo) wait_on_gloo(oldest);
    }
    if (transfer.on_gloo) {
      wait_on_gloo(transfer);
    } else if (!transfer.has_ended && transfer.is_send) {
      waiter_.await_sent(team().in_group(transfer.peer), transfer.mark);
    } else if (!transfer.has_ended) {
      receive_from_link(transfer);
    }
  } catch (...) {
    throw route_.gloo->fail(current_error());
  }
  transfer.has_ended = true;
  return transfer.message.empty() ? transfer.data.data()
                                  : reinterpret_cast<std::byte*>(transfer.message.data());
}

void Exchange::wait(Id id) { copy_bytes(transfers_[id].data, read(id)); }

void Exchange::wait_all() {
  while (posted_ < large_receives_.size()) read(*large_receives_[posted_]);
  // From the last to the first on Gloo, since each wait that finds its transfer ended costs no
  // sleep.
  for (Id id = transfers_.size(); id-- > 0;) {
    if (transfers_[id].on_gloo) wait(id);
  }
  for (Id id = 0; id < transfers_.size(); ++id) {
    if (!transfers_[id].has_ended) wait(id);
  }
  if (expected_ < (1 << 20)) return;
  // One exchange with a late peer must not slow down the next.
  const std::chrono::duration<double, std::micro> time = Clock::now() - start_;
  route_.rate =
      std::max(static_cast<double>(expected_) / time.count(), 0.9 * route_.rate.value_or(0));
}

}  // namespace ddpffi
