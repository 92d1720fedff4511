#include "p2p/engine.h"

#include <list>

#include "base/process.h"
#include "p2p/failure_check.h"
#include "p2p/gloo_stream.h"
#include "p2p/match_queue.h"
#include "p2p/packets.h"
#include "p2p/send_queue.h"
#include "tensor/layout.h"
#include "transport/network/exchange.h"
#include "transport/shm/copier.h"

namespace ddpffi {
namespace {

constexpr size_t kMaxEagerSize = 16 << 10;
// On a link, messages of up to kMaxOnLink are eager too, until this many bytes await their acks.
constexpr size_t kMaxEagerOnLinks = 8 << 20;
// This makes the data of a piece start at a cache line.
constexpr size_t kPiecePadding = kAlignment - Fifo::kHeaderSize;
// Small enough that the receiver copies one piece while the sender writes the next.
constexpr size_t kPieceSize = 16 << 10;
// About as much as the sender can write before the CTS arrives.
constexpr size_t kMaxEarlySize = 64 << 10;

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

class P2pEngine final : public P2p {
 public:
  P2pEngine(Transport& transport, std::shared_ptr<Executor> notifier)
      : transport_(transport), notifier_(std::move(notifier)) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
            bool is_awaited) override {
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

  void refuse(Op op, int64_t peer, int64_t tag, const std::string& message) override {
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

  P2p::Unfinished unfinished(bool with_c10d) override {
    if (idle()) return {};
    const Locked lock(*this);
    int64_t transfers = unfinished_;
    bool has_unmatched_receives = false;
    const auto counts = [&](const Posted& posted) {
      return with_c10d || !posted.request->is_from_c10d;
    };
    receives_.for_each([&](const Posted& receive) {
      if (!receive.work || !counts(receive)) return;
      has_unmatched_receives = true;
      --transfers;
    });
    // A receive on Gloo is in none of the lists, and so is always counted.
    for_each_posted([&](const Posted& posted, int64_t /*peer*/) {
      if (posted.work && !counts(posted)) --transfers;
    });
    return {transfers > 0, has_unmatched_receives};
  }

  void cancel_receives(bool with_c10d, const Error& error) override {
    const Locked lock(*this);
    receives_.remove_if([&](Posted& receive) {
      if (!receive.work || (!with_c10d && receive.request->is_from_c10d)) return false;
      finish(std::move(receive), error);
      return true;
    });
  }

  void refuse_unreceived(const std::string& message) override {
    const Locked lock(*this);
    advance();
    unexpected_.for_each([&](const auto& rts) {
      std::string_view packet = rts.second;
      send_queue_.send(rts.first, AckHeader{take_front<RtsHeader>(packet).send_id}, message);
    });
    unexpected_.clear();
  }

  bool settled() override {
    progress_in_background();
    const std::lock_guard lock(mutex_);
    return idle() && *unreleased_ == 0;
  }

  void stop() override {
    on_tick();
    if (fifo_ != nullptr) fifo_->event().notify();
    progress_thread_.stop();
    // Wait for any thread that is matching. Nothing is left to match, so no thread is added later.
    std::unique_lock<std::mutex>{mutex_}.unlock();
    for (auto& [stream, thread] : gloo_threads_) thread.stop();
  }

  void progress(Work& work, bool may_block) override {
    if (may_be_remote(*work.message())) return progress_on_links(work, may_block);
    ++waiters_;
    // Leave a long message to the progress thread, so that this thread can be interrupted.
    Deadline deadline(kPollInterval / 10);
    for (int rounds = 1; !work.has_ended() && (rounds % 16 != 0 || !deadline.expired()); ++rounds) {
      if (!FutexEvent::spin_wait(fifo_->oversubscription(),
                                 [&] { return work.has_ended() || progress_once(); }))
        break;
    }
    --waiters_;
    schedule_progress(work.has_ended() ? Executor::kDelayed : Executor::kImmediate);
  }

  void progress_in_background() override {
    schedule_progress(Executor::kImmediate);
    peer_table_.mesh().stop_polling();
  }

  bool on_message(int64_t peer, const Message& message) override {
    const Topic topic = message.topic;
    if (topic != Topic::kRts && topic != Topic::kCts && topic != Topic::kAck) return false;
    const Locked lock(*this);
    read_packet(peer, topic, message.body);
    return true;
  }

  void on_tick() override {
    // A refused receive does not count as unfinished, but its sender still needs an ack.
    if (idle()) return static_cast<void>(progress_once());
    if (const auto found = find_failure()) peer_table_.fail(*found);
    const auto failure = team_.health().failure();
    if (!failure) return;
    const Locked lock(*this);
    fail_all(*failure);
  }

 private:
  struct Posted {
    const Tensor& tensor() const { return *request->any_tensor(); }

    std::shared_ptr<const Request> request;
    // Null for a refused receive, which has `refusal` and no tensor.
    std::shared_ptr<Work> work;
    std::string refusal{};
    // See FailureCheck::add.
    int64_t progress_query = 0;
    // How many bytes of a send went as early pieces.
    size_t early_size = 0;
    // How many bytes of a send count toward kMaxEagerOnLinks.
    size_t eager_size = 0;
    std::shared_ptr<GlooStream> on_gloo{};
    // See FailureCheck::add_moving.
    std::optional<Clock::time_point> moving_since{};
  };
  // A thread that waits for a message of another host, and so keeps its tensor alive.
  struct Waiter {
    // It will wait for the message's stream itself, if that is posted at once.
    bool takes_stream = false;
    bool is_polling = false;
    std::atomic<bool> has_stream{false};
    Posted streaming{};
  };
  // A large message on its way through the FIFO.
  struct Stream {
    Posted posted;
    int64_t send_id;
    Dense dense;
    size_t moved = 0;
  };
  // A receive whose ack has not left this process. It must not end yet, since the process could
  // then exit and the sender would never get the ack.
  struct PendingAck {
    Posted receive;
    uint64_t packet_number;
    std::optional<Error> error;
  };

  // Holds the engine's lock, and after unlocking releases the tensors of the messages that have
  // ended. Releasing a Python tensor may take Python's lock, which the library's threads must not
  // wait for, so they leave it to the notifier.
  class Locked {
   public:
    explicit Locked(P2pEngine& engine) : engine_(engine) { engine.mutex_.lock(); }
    Locked(const Locked&) = delete;
    Locked& operator=(const Locked&) = delete;
    ~Locked() {
      std::vector<Posted> ended = std::move(engine_.ended_);
      const bool defers_release = !ended.empty() && on_library_thread();
      if (defers_release) ++*engine_.unreleased_;
      engine_.mutex_.unlock();
      if (!defers_release) return;
      try {
        engine_.notifier_->add([ended = std::move(ended), count = engine_.unreleased_]() mutable {
          ended.clear();
          --*count;
        });
      } catch (...) {
        --*engine_.unreleased_;  // The job was not queued, so this thread has released them.
      }
    }

   private:
    P2pEngine& engine_;
  };

  // These methods are called with the lock held.

  void post_send(Posted send, bool is_awaited) {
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
    if (!rts.is_eager && send_queue_.is_local(peer) && !send_queue_.holds_packets() &&
        is_dense(tensor)) {
      const Bytes early(tensor.data, std::min(size, kMaxEarlySize));
      const size_t half = align_up(size / 2);
      while (const size_t sent =
                 send_piece(peer, Topic::kEarlyPiece, slice(early, send.early_size, half))) {
        send.early_size += sent;
      }
    }
    sends_.emplace_hint(sends_.end(), rts.send_id, std::move(send));
    if (send_queue_.holds_packets()) has_output_ = true;
  }

  void post_receive(Posted posted) {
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

  void read_packet(int64_t peer, Topic topic, std::string_view packet) {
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
      finish(std::move(send.mapped()),
             rest.empty() ? std::nullopt : std::optional(refusal_by(peer, rest)));
    }
  }

  void match(int64_t sender, std::string_view packet, Posted posted, bool was_posted_first) {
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

  void acknowledge(int64_t sender, int64_t send_id, Posted receive,
                   std::optional<Error> error = {}) {
    const uint64_t packet_number =
        send_queue_.send(sender, AckHeader{send_id}, error ? error->what() : "");
    if (packet_number == 0) return finish(std::move(receive), error, sender);
    pending_acks_[sender].push_back({std::move(receive), packet_number, std::move(error)});
  }

  void start_transfer(int64_t peer, int64_t send_id, Posted posted, size_t moved = 0) {
    const bool sending = posted.request->op == Op::kSend;
    posted.work->note_moving();
    try {
      if (moved == posted.tensor().size_in_bytes()) {
        sends_.emplace(send_id, posted);
        return;
      }
      if (send_queue_.is_local(peer)) {
        Dense dense(posted.tensor(), sending ? Dense::kValues : Dense::kAnything);
        (sending ? outgoing_ : incoming_)[peer].push_back(
            {posted, send_id, std::move(dense), moved});
        return;
      }
      start_on_gloo(peer, send_id, posted);
    } catch (...) {
      const Error error = peer_table_.fail(current_error());
      finish(std::move(posted), error);
    }
  }

  // A send needs no thread once Gloo has it, since the receiver's ack ends it.
  void start_on_gloo(int64_t peer, int64_t send_id, Posted posted) {
    posted.on_gloo = std::make_shared<GlooStream>(transport_, posted.request, peer, send_id);
    const bool is_posted = posted.on_gloo->post_if_quick();
    const auto waiter = awaited_.find(posted.work.get());
    const bool is_send = posted.request->op == Op::kSend;
    if (is_posted && waiter != awaited_.end() && waiter->second.takes_stream) {
      waiter->second.streaming = posted;
      waiter->second.has_stream = true;
    } else if (!is_posted || !is_send) {
      leave_to_background(posted);
    }
    if (is_send) sends_.emplace(send_id, std::move(posted));
  }

  void leave_to_background(const Posted& posted) {
    const bool is_send = posted.request->op == Op::kSend;
    auto job = [this, is_send, posted = posted]() mutable {
      auto error =
          catch_error([&] { is_send ? posted.on_gloo->post() : posted.on_gloo->receive(); });
      if (error) error = peer_table_.fail(*error);
      const Locked lock(*this);
      is_send ? release(std::move(posted)) : end_receive(std::move(posted), error);
    };
    const auto error = catch_error([&] {
      team_.health().throw_if_failed();
      const std::pair key(posted.on_gloo->peer(), posted.request->op);
      gloo_threads_.try_emplace(key, "ddpffi-p2p").first->second.add(std::move(job));
    });
    if (!error) return;
    const Error failure = peer_table_.fail(*error);
    posted.on_gloo->stop();
    if (!is_send) finish(posted, failure);
  }

  void end_receive(Posted receive, const std::optional<Error>& error) {
    if (error) return finish(std::move(receive), error);
    const std::shared_ptr<GlooStream> stream = std::move(receive.on_gloo);
    acknowledge(stream->peer(), stream->send_id(), std::move(receive));
    // No tick would end a receive that began to wait for its ack after the group had failed.
    if (team_.health().failure()) fail_all(*team_.health().failure());
  }

  void take_piece(int64_t sender, std::string_view piece) {
    std::list<Stream>& streams = incoming_[sender];
    // After a failure, the memory is the caller's again.
    if (streams.empty() || team_.health().failure()) return;
    Stream& stream = streams.front();
    piece.remove_prefix(kPiecePadding);
    const Bytes whole = stream.dense.bytes();
    // The packet lies in the FIFO, and may be overwritten by this rank until this returns.
    auto* slot = reinterpret_cast<std::byte*>(const_cast<char*>(piece.data()));
    Copier(2 * whole.size()).swap(whole.subspan(stream.moved, piece.size()), slot);
    stream.moved += piece.size();
    if (stream.moved < whole.size()) return;
    stream.dense.write_back();
    acknowledge(sender, stream.send_id, std::move(stream.posted));
    streams.pop_front();
  }

  // Returns how much of `rest` it sent.
  size_t send_piece(int64_t peer, Topic topic, Bytes rest) {
    const Bytes piece = slice(rest, 0, kPieceSize);
    std::byte* slot = piece.empty() ? nullptr : fifo_->reserve(peer, kPiecePadding + piece.size());
    if (slot == nullptr) return 0;
    stage(slot + kPiecePadding, piece);
    fifo_->post(peer, topic, kPiecePadding + piece.size());
    return piece.size();
  }

  bool send_pieces() {
    // Send only a few pieces at a time, so that other threads get the lock.
    constexpr int kMaxPieces = 16;
    int sent = 0;
    for (auto& [peer, streams] : outgoing_) {
      for (const int limit = sent + kMaxPieces; !streams.empty() && sent < limit; ++sent) {
        Stream& stream = streams.front();
        const size_t size =
            send_piece(peer, Topic::kPiece, stream.dense.bytes().subspan(stream.moved));
        if (size == 0) break;
        stream.moved += size;
        if (stream.moved < stream.dense.bytes().size()) continue;
        sends_.emplace(stream.send_id, std::move(stream.posted));
        streams.pop_front();
      }
    }
    std::erase_if(outgoing_, [](const auto& entry) { return entry.second.empty(); });
    return sent > 0;
  }

  // Does whatever can be done without waiting. Returns whether it did anything.
  bool advance() {
    bool moved = fifo_ != nullptr && fifo_->collect([&](int64_t peer, Topic topic, Bytes packet) {
      read_packet(peer, topic, {reinterpret_cast<const char*>(packet.data()), packet.size()});
    });
    if (send_queue_.holds_packets()) moved = send_queue_.flush() || moved;
    if (!outgoing_.empty()) moved = send_pieces() || moved;
    for (auto& [sender, queue] : pending_acks_) {
      for (; !queue.empty() && send_queue_.has_sent(sender, queue[0].packet_number);
           queue.pop_front()) {
        finish(std::move(queue[0].receive), queue[0].error, sender);
      }
    }
    has_output_.store(send_queue_.holds_packets() || !outgoing_.empty(), std::memory_order_relaxed);
    return moved;
  }

  void finish(Posted posted, const std::optional<Error>& error, int64_t sender = -1) {
    if (!posted.work) return;
    --unfinished_;
    posted.work->finish(error ? std::optional(error->during(posted.request->name())) : error,
                        error ? -1 : sender);
    eager_on_links_ -= posted.eager_size;
    const auto waiter = awaited_.find(posted.work.get());
    release(std::move(posted));
    // A thread that finds its work ended does not begin to poll.
    if (waiter != awaited_.end() && !waiter->second.is_polling) awaited_.erase(waiter);
  }

  void release(Posted posted) {
    if (posted.tensor().owner && !awaited_.contains(posted.work.get())) {
      ended_.push_back(std::move(posted));
    }
  }

  void fail_all(const Error& failure) {
    for_each_posted([&](Posted& posted, int64_t /*peer*/) {
      if (posted.on_gloo) posted.on_gloo->stop();
      finish(std::move(posted), failure);
    });
    sends_.clear();
    receives_.clear();
    outgoing_.clear();
    incoming_.clear();
    pending_acks_.clear();
  }

  void for_each_posted(const std::function<void(Posted&, int64_t peer)>& visit) {
    for (auto& [send_id, send] : sends_) visit(send, send.request->root);
    receives_.for_each([&](Posted& receive) { visit(receive, receive.request->root); });
    for (auto* direction : {&outgoing_, &incoming_}) {
      for (auto& [peer, streams] : *direction) {
        for (Stream& stream : streams) visit(stream.posted, peer);
      }
    }
    for (auto& [sender, queue] : pending_acks_) {
      for (PendingAck& one : queue) visit(one.receive, sender);
    }
  }

  // These methods are called without the lock.

  bool idle() const { return unfinished_ == 0; }

  bool may_be_remote(const Request& request) const {
    if (request.root != DDP_ANY_SOURCE) return !send_queue_.is_local(request.root);
    return fifo_ == nullptr || team_.hosts().size() > 1;
  }

  void progress_on_links(Work& work, bool may_block) {
    std::unique_lock lock(mutex_);
    Waiter& waiter = awaited_[&work];
    // A second thread that waits for the same work only sleeps.
    if (std::exchange(waiter.is_polling, true)) return;
    waiter.takes_stream = may_block;
    lock.unlock();
    const auto has_news = [&] { return progress_once(), work.has_ended() || waiter.has_stream; };
    while (peer_table_.poll_until(has_news) && waiter.has_stream.exchange(false)) {
      if (!wait_for_stream(std::exchange(waiter.streaming, {}))) break;
    }
    if (work.message()->root == DDP_ANY_SOURCE) schedule_progress(Executor::kImmediate);
    const Locked again(*this);
    const auto entry = awaited_.extract(&work);
    if (waiter.has_stream && waiter.streaming.request->op == Op::kRecv) {
      leave_to_background(waiter.streaming);
    }
  }

  // Returns false if the stream takes so long that this thread must be able to be interrupted.
  bool wait_for_stream(Posted posted) {
    bool has_ended = false;
    const auto error = catch_error([&] { has_ended = posted.on_gloo->wait_briefly(); });
    if (posted.request->op == Op::kSend) return has_ended;
    const Locked lock(*this);
    has_ended || error ? end_receive(std::move(posted), error) : leave_to_background(posted);
    return has_ended;
  }

  bool progress_once() {
    if (fifo_ == nullptr || !(has_output_ || fifo_->has_packets())) return false;
    try {
      const Locked lock(*this);
      return !team_.health().failure() && advance();
    } catch (...) {
      peer_table_.fail(current_error());
      return false;
    }
  }

  void schedule_progress(Executor::Schedule schedule) {
    if (fifo_ == nullptr || idle()) return;
    try {
      if (!progress_is_scheduled_.exchange(true)) {
        progress_thread_.add([this] { progress_until_idle(); }, schedule);
      } else if (schedule != Executor::kDelayed) {
        progress_thread_.wake();
      }
    } catch (...) {
      peer_table_.fail(current_error());
    }
  }

  void progress_until_idle() {
    const auto is_needed = [&] { return !idle() && waiters_ == 0 && !team_.health().failure(); };
    const auto should_wake = [&] { return !is_needed() || progress_once(); };
    do {
      while (is_needed()) {
        // The program's threads may need the core, so spin only for as long as a wake-up would
        // take.
        if (!FutexEvent::spin_wait(Oversubscription::kQuota, should_wake))
          fifo_->event().sleep_unless(should_wake, kPollInterval);
      }
      progress_is_scheduled_ = false;
    } while (is_needed() && !progress_is_scheduled_.exchange(true));
  }

  std::optional<Error> find_failure() {
    FailureCheck check(team_);
    const Locked lock(*this);
    if (team_.health().failure()) return std::nullopt;
    advance();
    for_each_posted([&](Posted& posted, int64_t peer) {
      if (posted.on_gloo) return check.add_moving(*posted.request, peer, posted.moving_since);
      if (posted.work) check.add(*posted.request, *posted.work, peer, posted.progress_query);
    });
    return check.result();
  }

  Transport& transport_;
  const Team& team_ = transport_.team();
  PeerTable& peer_table_ = team_.peer_table();
  Fifo* const fifo_ = transport_.fifo();
  const std::shared_ptr<Executor> notifier_;

  std::atomic<int64_t> unfinished_{0};
  // The notifier's jobs that have yet to release tensors. It may outlive the engine.
  const std::shared_ptr<std::atomic<int>> unreleased_ = std::make_shared<std::atomic<int>>();
  // The threads that poll the FIFO while they wait for their work.
  std::atomic<int> waiters_{0};
  std::atomic<bool> progress_is_scheduled_{false};
  // Some packet or piece is waiting for space in the FIFO.
  std::atomic<bool> has_output_{false};

  std::mutex mutex_;
  SendQueue send_queue_{peer_table_, fifo_};
  int64_t last_send_id_ = 0;
  // The sends that wait for a CTS or an ack, by id.
  std::map<int64_t, Posted> sends_;
  MatchQueue<Posted> receives_;
  // Each RTS packet that no receive has matched yet, with its sender.
  MatchQueue<std::pair<int64_t, std::string>> unexpected_;
  // By peer. Both ends keep a pair's messages in the order of their CTS packets.
  std::map<int64_t, std::list<Stream>> outgoing_;
  std::map<int64_t, std::list<Stream>> incoming_;
  // By sender: whether to keep the early pieces that follow its last RTS.
  std::vector<bool> keeps_early_pieces_ = std::vector<bool>(team_.size());
  std::map<int64_t, std::deque<PendingAck>> pending_acks_;
  size_t eager_on_links_ = 0;
  std::map<const Work*, Waiter> awaited_;
  // For the streams on Gloo that no waiter serves: a thread for each peer and direction.
  std::map<std::pair<int64_t, Op>, Executor> gloo_threads_;
  // The messages that have ended since the lock was taken. See Locked.
  std::vector<Posted> ended_;

  Executor progress_thread_{"ddpffi-fifo"};
};

}  // namespace

std::unique_ptr<P2p> make_p2p_engine(Transport& transport, std::shared_ptr<Executor> notifier) {
  return std::make_unique<P2pEngine>(transport, std::move(notifier));
}

}  // namespace ddpffi
