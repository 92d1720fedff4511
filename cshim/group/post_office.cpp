// What the letters mean.
#include "group/post_office.h"

#include "base/process.h"
#include "transport/shm/copier.h"

namespace ddpffi {
namespace {

// So that the data of a piece starts a cache line.
constexpr size_t kPiecePadding = kAlignment - Postbox::kHeaderSize;
// Small enough that both ends copy at once.
constexpr size_t kPieceSize = 16 << 10;
// About what can be written while an answer is on its way.
constexpr size_t kMostEarly = 64 << 10;
constexpr std::string_view kEarlyTaken = "+";

template <class Value>
Value take_front(std::string_view& letter) {
  Value value;
  letter.copy(reinterpret_cast<char*>(&value), sizeof value);
  letter.remove_prefix(sizeof value);
  return value;
}

std::byte* put(std::byte* room, const void* bytes, size_t size) {
  return std::copy_n(static_cast<const std::byte*>(bytes), size, room);
}

Error refusal_by(int64_t peer, std::string_view message) {
  return Error(DDP_ERROR_MISMATCH, message, {peer}).as_bystander();
}

}  // namespace

// The last hold on a Python tensor takes Python's lock, which the library's threads must not wait
// for.
PostOffice::Locked::~Locked() {
  std::vector<Posted> ended = std::move(office_.ended_);
  const bool hands_over = !ended.empty() && on_library_thread();
  if (hands_over) ++*office_.unreleased_;
  office_.mutex_.unlock();
  if (!hands_over) return;
  try {
    office_.notifier_->post([ended = std::move(ended), count = office_.unreleased_]() mutable {
      ended.clear();
      --*count;
    });
  } catch (...) {
    --*office_.unreleased_;  // With no other thread, this one has let them go.
  }
}

bool PostOffice::settled() {
  hurry();
  const std::lock_guard lock(mutex_);
  return idle() && *unreleased_ == 0;
}

void PostOffice::post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
                      bool is_awaited) {
  const int64_t peer = request->root;
  const bool is_large = request->any_tensor()->size_in_bytes() > kLargestInOffer;
  if (!request->is_from_c10d) work->start_timeout();
  Posted posted{std::move(request), std::move(work)};
  try {
    const Locked lock(*this);
    team_.health().throw_if_failed();
    ++unfinished_;
    if (posted.request->op == Op::kSend) {
      offer(std::move(posted));
    } else {
      receive(std::move(posted));
    }
  } catch (...) {
    throw roster_.fail(current_error());
  }
  if (!is_awaited) {
    tend();
    arrange_tending(is_large ? Backlog::kAtOnce : Backlog::kSoon);
  }
  if (!team_.health().troubled()) return;
  const GonePeers gone = team_.health().gone();
  if (gone.any_lost() || gone.contains(peer) || std::ssize(gone) == team_.size() - 1) on_tick();
}

void PostOffice::refuse(Op op, int64_t peer, int64_t tag, const std::string& message) {
  const Locked lock(*this);
  if (team_.health().failure()) return;
  if (op == Op::kSend) {
    const OfferHead head{0, tag, 0, -1, 0, 0, true};
    const std::string_view reason = std::string_view(message).substr(0, kLargestInOffer);
    courier_.send(peer, Topic::kOffer, sizeof head + reason.size(), [&](std::byte* room) {
      put(put(room, &head, sizeof head), reason.data(), reason.size());
    });
  } else {
    const auto request = std::make_shared<Request>(op);
    request->root = peer;
    request->tag = tag;
    receive({request, nullptr, 0, message.substr(0, kLargestInOffer)});
  }
  advance();
}

void PostOffice::refuse_unreceived(const std::string& message) {
  const Locked lock(*this);
  advance();
  offers_.for_each([&](const auto& offer) {
    std::string_view head = offer.second;
    answer(offer.first, Topic::kReceived, take_front<OfferHead>(head).number, message);
  });
  offers_.clear();
}

bool PostOffice::on_message(int64_t peer, const Message& message) {
  const Topic topic = message.topic;
  if (topic != Topic::kOffer && topic != Topic::kAccept && topic != Topic::kReceived) return false;
  const Locked lock(*this);
  read_letter(peer, topic, message.body);
  return true;
}

void PostOffice::offer(Posted send) {
  const Tensor& tensor = send.tensor();
  const OfferHead head{++sends_posted_,
                       send.request->tag,
                       tensor.count,
                       send.request->value_count.value_or(-1),
                       tensor.dtype,
                       static_cast<int16_t>(tensor.shape.size()),
                       false};
  const size_t shape_size = tensor.shape.size() * sizeof(int64_t);
  const size_t payload = tensor.size_in_bytes() <= kLargestInOffer ? tensor.size_in_bytes() : 0;
  courier_.send(send.request->root, Topic::kOffer, sizeof head + shape_size + payload,
                [&](std::byte* room) {
                  room = put(put(room, &head, sizeof head), tensor.shape.data(), shape_size);
                  if (payload > 0) pack(tensor, room);
                });
  const int64_t peer = send.request->root;
  if (payload == 0 && courier_.is_near(peer) && !courier_.holds_letters() && is_dense(tensor)) {
    const Bytes early(tensor.data, std::min(tensor.size_in_bytes(), kMostEarly));
    while (const size_t sent = send_piece(peer, Topic::kEarlyPiece, early.subspan(send.early))) {
      send.early += sent;
    }
  }
  sends_.emplace_hint(sends_.end(), head.number, std::move(send));
  if (courier_.holds_letters()) has_output_ = true;
}

void PostOffice::receive(Posted posted) {
  const int64_t tag = posted.request->tag;
  const int64_t sender = posted.request->root;
  if (const auto offer = offers_.take(tag, sender)) {
    match(offer->first, offer->second, std::move(posted), false);
    if (courier_.holds_letters()) has_output_ = true;
    return;
  }
  // Only a link tells of a departure after all that the sender sent.
  if (sender != DDP_ANY_SOURCE && !courier_.is_near(sender)) roster_.reach(sender);
  receives_.add(tag, sender, std::move(posted));
}

void PostOffice::read_letter(int64_t peer, Topic topic, std::string_view letter) {
  if (topic == Topic::kEarlyPiece && !takes_early_[peer]) return;
  if (topic == Topic::kPiece || topic == Topic::kEarlyPiece) return take_piece(peer, letter);
  std::string_view rest = letter;
  if (topic == Topic::kOffer) {
    takes_early_[peer] = false;
    const int64_t tag = take_front<OfferHead>(rest).tag;
    if (auto posted = receives_.take(tag, peer))
      return match(peer, letter, *std::move(posted), true);
    return offers_.add(tag, peer, {peer, std::string(letter)});
  }
  auto send = sends_.extract(take_front<int64_t>(rest));
  if (!send) return;
  if (topic == Topic::kAccept) {
    const size_t moved = rest == kEarlyTaken ? send.mapped().early : 0;
    return start_moving(peer, send.key(), std::move(send.mapped()), moved);
  }
  finish(std::move(send.mapped()),
         rest.empty() ? std::nullopt : std::optional(refusal_by(peer, rest)));
}

Error PostOffice::describe_misfit(int64_t sender, const OfferHead& head, std::string_view shape,
                                  const Request& receive) const {
  Tensor sent;
  sent.dtype = head.dtype;
  while (std::ssize(sent.shape) < head.dimensions) sent.shape.push_back(take_front<int64_t>(shape));
  return {DDP_ERROR_MISMATCH,
          {name_rank(sender), " sent ",
           head.value_count < 0 ? sent.describe() : concat(head.value_count, " values"),
           " with tag ", head.tag, ", which does not fit ", name_rank(team_.rank()), "'s recv ",
           receive.value_count ? concat("of ", *receive.value_count, " values")
                               : "into " + receive.outputs[0].describe()},
          {sender}};
}

void PostOffice::match(int64_t sender, std::string_view offer, Posted posted, bool is_waiting) {
  const auto head = take_front<OfferHead>(offer);
  if (!posted.work) {
    answer(sender, Topic::kReceived, head.number, posted.refusal);
    return;
  }
  if (head.is_refusal) return finish(std::move(posted), refusal_by(sender, offer));
  const Tensor& tensor = posted.tensor();
  if (tensor.dtype != head.dtype || tensor.count != head.count ||
      posted.request->value_count.value_or(-1) != head.value_count) {
    const Error error = describe_misfit(sender, head, offer, *posted.request);
    return confirm(sender, head.number, std::move(posted), error);
  }
  if (tensor.size_in_bytes() > kLargestInOffer) {
    const bool takes_early = is_waiting && courier_.is_near(sender) && incoming_[sender].empty();
    if (takes_early) takes_early_[sender] = true;
    answer(sender, Topic::kAccept, head.number, takes_early ? kEarlyTaken : "");
    return start_moving(sender, head.number, std::move(posted));
  }
  unpack(tensor,
         reinterpret_cast<const std::byte*>(offer.data()) + head.dimensions * sizeof(int64_t));
  confirm(sender, head.number, std::move(posted));
}

uint64_t PostOffice::answer(int64_t sender, Topic topic, int64_t number, std::string_view remark) {
  return courier_.send(sender, topic, sizeof number + remark.size(), [&](std::byte* room) {
    put(put(room, &number, sizeof number), remark.data(), remark.size());
  });
}

void PostOffice::confirm(int64_t sender, int64_t number, Posted receive,
                         std::optional<Error> error) {
  const uint64_t mark = answer(sender, Topic::kReceived, number, error ? error->what() : "");
  if (mark == 0) return finish(std::move(receive), error, sender);
  unconfirmed_[sender].push_back({std::move(receive), mark, std::move(error)});
}

// Both ends queue a pair's messages in the order in which the receiver accepted them.
void PostOffice::start_moving(int64_t peer, int64_t number, Posted posted, size_t moved) {
  const bool sending = posted.request->op == Op::kSend;
  posted.work->note_moving();
  try {
    if (moved == posted.tensor().size_in_bytes()) {
      sends_.emplace(number, posted);
      return;
    }
    if (courier_.is_near(peer)) {
      Dense dense(posted.tensor(), sending ? Dense::kValues : Dense::kAnything);
      (sending ? outgoing_ : incoming_)[peer].push_back({posted, number, std::move(dense), moved});
      return;
    }
    SerialQueue& mover =
        movers_.try_emplace({peer, posted.request->op}, "ddpffi-p2p").first->second;
    mover.post([this, peer, sending, posted]() mutable {
      std::optional<Error> error;
      try {
        move_far(peer, *posted.request);
      } catch (...) {
        error = roster_.fail(current_error());
      }
      const Locked lock(*this);
      finish(std::move(posted), error, sending ? -1 : peer);
    });
  } catch (...) {
    const Error error = roster_.fail(current_error());
    finish(std::move(posted), error);
  }
}

void PostOffice::move_far(int64_t peer, const Request& request) {
  Watch watch(team_, request.name(), request.timeout, Watch::kTransfer);
  if (request.op == Op::kSend) {
    const Dense dense(request.inputs[0], Dense::kValues);
    transport_.send(watch, peer, dense.bytes());
    // Otherwise our exit could cut off bytes that are still in a socket's buffer.
    team_.receive({peer}, Topic::kDelivered, watch);
  } else {
    const Dense dense(request.outputs[0], Dense::kAnything);
    transport_.receive(watch, peer, dense.bytes());
    team_.send(peer, Topic::kDelivered, {}, watch);
    dense.write_back();
  }
}

void PostOffice::take_piece(int64_t sender, std::string_view piece) {
  std::list<Stream>& streams = incoming_[sender];
  // After a failure, the memory is the caller's again.
  if (streams.empty() || team_.health().failure()) return;
  Stream& stream = streams.front();
  piece.remove_prefix(kPiecePadding);
  const Bytes whole = stream.dense.bytes();
  // The letter lies in the postbox, and is ours until this returns.
  auto* box = reinterpret_cast<std::byte*>(const_cast<char*>(piece.data()));
  Copier(2 * whole.size()).swap(whole.subspan(stream.moved, piece.size()), box);
  stream.moved += piece.size();
  if (stream.moved < whole.size()) return;
  stream.dense.write_back();
  confirm(sender, stream.number, std::move(stream.posted));
  streams.pop_front();
}

// Returns how much of `rest` it sent.
size_t PostOffice::send_piece(int64_t peer, Topic topic, Bytes rest) {
  const Bytes piece = window(rest, 0, kPieceSize);
  std::byte* room = piece.empty() ? nullptr : postbox_->reserve(peer, kPiecePadding + piece.size());
  if (room == nullptr) return 0;
  stage(room + kPiecePadding, piece);
  postbox_->post(peer, topic, kPiecePadding + piece.size());
  return piece.size();
}

bool PostOffice::send_pieces() {
  // A few at a time leave the lock to others.
  constexpr int kMostPieces = 16;
  int sent = 0;
  for (auto& [peer, streams] : outgoing_) {
    for (const int most = sent + kMostPieces; !streams.empty() && sent < most; ++sent) {
      Stream& stream = streams.front();
      const size_t size =
          send_piece(peer, Topic::kPiece, stream.dense.bytes().subspan(stream.moved));
      if (size == 0) break;
      stream.moved += size;
      if (stream.moved < stream.dense.bytes().size()) continue;
      sends_.emplace(stream.number, std::move(stream.posted));
      streams.pop_front();
    }
  }
  std::erase_if(outgoing_, [](const auto& entry) { return entry.second.empty(); });
  return sent > 0;
}

bool PostOffice::advance() {
  bool moved =
      postbox_ != nullptr && postbox_->collect([&](int64_t peer, Topic topic, Bytes letter) {
        read_letter(peer, topic, {reinterpret_cast<const char*>(letter.data()), letter.size()});
      });
  if (courier_.holds_letters()) moved = courier_.flush() || moved;
  if (!outgoing_.empty()) moved = send_pieces() || moved;
  for (auto& [sender, queue] : unconfirmed_) {
    for (; !queue.empty() && courier_.has_sent(sender, queue[0].mark); queue.pop_front()) {
      finish(std::move(queue[0].receive), queue[0].error, sender);
    }
  }
  has_output_.store(courier_.holds_letters() || !outgoing_.empty(), std::memory_order_relaxed);
  return moved;
}

void PostOffice::finish(Posted posted, const std::optional<Error>& error, int64_t sender) {
  if (!posted.work) return;
  --unfinished_;
  posted.work->finish(error ? std::optional(error->during(posted.request->name())) : error,
                      error ? -1 : sender);
  if (posted.tensor().owner) ended_.push_back(std::move(posted));
}

std::unique_ptr<Mailbox> make_mailbox(Transport& transport, std::shared_ptr<SerialQueue> notifier) {
  return std::make_unique<PostOffice>(transport, std::move(notifier));
}

}  // namespace ddpffi
