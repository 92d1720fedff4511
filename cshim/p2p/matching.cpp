// Pairs the p2p engine's sends with their receives.
#include "p2p/engine.h"
#include "p2p/packets.h"
#include "transport/network/exchange.h"

namespace ddpffi {
namespace {

// On a link, messages of up to kMaxOnLink are eager too, until this many bytes await their acks.
constexpr size_t kMaxEagerOnLinks = 8 << 20;

template <class Value>
Value take_front(std::string_view& packet) {
  Value value{};
  packet.copy(reinterpret_cast<char*>(&value), sizeof value);
  packet.remove_prefix(sizeof value);
  return value;
}

Error refusal_by(int64_t peer, std::string_view message) {
  return Error(DDP_ERROR_MISMATCH, message, {peer}).as_bystander();
}

Error describe_mismatch(int64_t sender, const RtsHeader& rts, std::string_view shape,
                        int64_t receiver, const Request& receive) {
  Tensor sent;
  sent.dtype = rts.dtype;
  while (std::ssize(sent.shape) < rts.dimensions) sent.shape.push_back(take_front<int64_t>(shape));
  return {DDP_ERROR_MISMATCH,
          {name_rank(sender), " sent ",
           rts.value_count < 0 ? sent.describe() : concat(rts.value_count, " values"), " with tag ",
           rts.tag, ", which does not fit ", name_rank(receiver), "'s recv ",
           receive.value_count ? concat("of ", *receive.value_count, " values")
                               : "into " + receive.outputs[0].describe()},
          {sender}};
}

}  // namespace

void P2pEngine::post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
                     bool is_awaited) {
  const int64_t peer = request->root;
  const size_t size = request->any_tensor()->size_in_bytes();
  const bool is_remote = may_be_remote(*request);
  if (!request->is_from_c10d) work->start_timeout();
  Posted posted{std::move(request), std::move(work)};
  try {
    const Locked lock(*this);
    team_.health().throw_if_failed();
    ++unfinished_;
    if (is_awaited && is_remote) awaited_[posted.work.get()].takes_stream = true;
    if (posted.request->op == Op::kSend) {
      post_send(std::move(posted), is_awaited);
    } else {
      post_receive(std::move(posted));
    }
  } catch (...) {
    throw peer_table_.fail(current_error());
  }
  if (!is_awaited) {
    progress_once();
    schedule_progress(size > kMaxEagerSize ? Executor::kImmediate : Executor::kDelayed);
    if (is_remote && size > kMaxOnLink) peer_table_.mesh().stop_polling();
  }
  if (!team_.health().troubled()) return;
  const GonePeers gone = team_.health().gone();
  if (gone.any_lost() || gone.contains(peer) || std::ssize(gone) == team_.size() - 1) on_tick();
}

void P2pEngine::refuse(Op op, int64_t peer, int64_t tag, const std::string& message) {
  const Locked lock(*this);
  if (team_.health().failure()) return;
  const std::string reason = message.substr(0, kMaxEagerSize);
  if (op == Op::kSend) {
    send_queue_.send(peer, RtsHeader{.tag = tag, .is_refusal = true}, reason);
  } else {
    const auto request = std::make_shared<Request>(op);
    request->root = peer;
    request->tag = tag;
    post_receive({request, nullptr, reason});
  }
  advance();
}

void P2pEngine::refuse_unreceived(const std::string& message) {
  const Locked lock(*this);
  advance();
  unexpected_.for_each([&](const auto& rts) {
    std::string_view packet = rts.second;
    send_queue_.send(rts.first, AckHeader{take_front<RtsHeader>(packet).send_id}, message);
  });
  unexpected_.clear();
}

bool P2pEngine::on_message(int64_t peer, const Message& message) {
  const Topic topic = message.topic;
  if (topic != Topic::kRts && topic != Topic::kCts && topic != Topic::kAck) return false;
  const Locked lock(*this);
  read_packet(peer, topic, message.body);
  return true;
}

void P2pEngine::post_send(Posted&& send, bool is_awaited) {
  const Tensor& tensor = send.tensor();
  const int64_t peer = send.request->root;
  const size_t size = tensor.size_in_bytes();
  if (size > kMaxEagerSize && size <= kMaxOnLink && !send_queue_.is_local(peer) &&
      eager_on_links_ + size <= kMaxEagerOnLinks) {
    eager_on_links_ += send.eager_size = size;
  }
  // In two pieces, the two copies overlap. But the sender may have to send them again.
  const bool is_halved = is_awaited && size > kMaxEagerSize / 2 && send_queue_.is_local(peer);
  const RtsHeader rts{.send_id = ++last_send_id_,
                      .tag = send.request->tag,
                      .count = tensor.count,
                      .value_count = send.request->value_count.value_or(-1),
                      .dtype = tensor.dtype,
                      .dimensions = static_cast<int16_t>(tensor.shape.size()),
                      .is_eager = (size <= kMaxEagerSize && !is_halved) || send.eager_size > 0};
  const size_t shape_size = tensor.shape.size() * sizeof(int64_t);
  const size_t payload = rts.is_eager ? size : 0;
  send_queue_.send(peer, rts, shape_size + payload, [&](std::byte* body) {
    std::copy_n(reinterpret_cast<const std::byte*>(tensor.shape.data()), shape_size, body);
    if (payload > 0) pack(tensor, body + shape_size);
  });
  if (!rts.is_eager && send_queue_.is_local(peer)) send_early_pieces(peer, send);
  sends_.emplace_hint(sends_.end(), rts.send_id, std::move(send));
  if (send_queue_.holds_packets()) has_output_ = true;
}

void P2pEngine::post_receive(Posted&& posted) {
  const int64_t tag = posted.request->tag;
  const int64_t sender = posted.request->root;
  if (const auto rts = unexpected_.take(tag, sender)) {
    match(rts->first, rts->second, std::move(posted), false);
    if (send_queue_.holds_packets()) has_output_ = true;
    return;
  }
  // Connect to the sender, since only on a direct link is its departure notice sure to arrive
  // after everything else that it has sent.
  if (sender != DDP_ANY_SOURCE && !send_queue_.is_local(sender)) peer_table_.reach(sender);
  receives_.add(tag, sender, std::move(posted));
}

void P2pEngine::read_packet(int64_t peer, Topic topic, std::string_view packet) {
  if (topic == Topic::kEarlyPiece && !keeps_early_pieces_[peer]) return;
  if (topic == Topic::kPiece || topic == Topic::kEarlyPiece) return take_piece(peer, packet);
  std::string_view rest = packet;
  if (topic == Topic::kRts) {
    keeps_early_pieces_[peer] = false;
    const int64_t tag = take_front<RtsHeader>(rest).tag;
    if (auto posted = receives_.take(tag, peer))
      return match(peer, packet, *std::move(posted), true);
    return unexpected_.add(tag, peer, {peer, std::string(packet)});
  }
  if (topic == Topic::kCts) {
    const auto cts = take_front<CtsHeader>(rest);
    if (auto send = sends_.extract(cts.send_id)) {
      const size_t moved = cts.keeps_early_pieces != 0 ? send.mapped().early_size : 0;
      start_transfer(peer, cts.send_id, std::move(send.mapped()), moved);
    }
  } else if (auto send = sends_.extract(take_front<AckHeader>(rest).send_id)) {
    if (send.mapped().on_gloo) send.mapped().on_gloo->end_send();
    finish(std::move(send.mapped()),
           rest.empty() ? std::nullopt : std::optional(refusal_by(peer, rest)));
  }
}

void P2pEngine::match(int64_t sender, std::string_view packet, Posted&& posted,
                      bool was_posted_first) {
  const auto rts = take_front<RtsHeader>(packet);
  if (!posted.work) {
    send_queue_.send(sender, AckHeader{rts.send_id}, posted.refusal);
    return;
  }
  if (rts.is_refusal) return finish(std::move(posted), refusal_by(sender, packet));
  const Tensor& tensor = posted.tensor();
  if (tensor.dtype != rts.dtype || tensor.count != rts.count ||
      posted.request->value_count.value_or(-1) != rts.value_count) {
    const Error error = describe_mismatch(sender, rts, packet, team_.rank(), *posted.request);
    return acknowledge(sender, rts.send_id, std::move(posted), error);
  }
  if (!rts.is_eager) {
    const bool keeps_early =
        was_posted_first && send_queue_.is_local(sender) && incoming_[sender].empty();
    if (keeps_early) keeps_early_pieces_[sender] = true;
    send_queue_.send(sender, CtsHeader{rts.send_id, keeps_early ? 1 : 0});
    return start_transfer(sender, rts.send_id, std::move(posted));
  }
  unpack(tensor,
         reinterpret_cast<const std::byte*>(packet.data()) + rts.dimensions * sizeof(int64_t));
  acknowledge(sender, rts.send_id, std::move(posted));
}

void P2pEngine::acknowledge(int64_t sender, int64_t send_id, Posted&& receive,
                            std::optional<Error> error) {
  const uint64_t packet_number =
      send_queue_.send(sender, AckHeader{send_id}, error ? error->what() : "");
  if (packet_number == 0) return finish(std::move(receive), error, sender);
  pending_acks_[sender].push_back({std::move(receive), packet_number, std::move(error)});
}

void P2pEngine::start_transfer(int64_t peer, int64_t send_id, Posted posted, size_t moved) {
  const bool sending = posted.request->op == Op::kSend;
  posted.work->note_moving();
  try {
    if (moved == posted.tensor().size_in_bytes()) {
      sends_.emplace(send_id, posted);
      return;
    }
    if (send_queue_.is_local(peer)) {
      Dense dense(posted.tensor(), sending ? Dense::kValues : Dense::kAnything);
      (sending ? outgoing_ : incoming_)[peer].push_back({posted, send_id, std::move(dense), moved});
      return;
    }
    start_on_gloo(peer, send_id, posted);
  } catch (...) {
    const Error error = peer_table_.fail(current_error());
    finish(std::move(posted), error);
  }
}

}  // namespace ddpffi
