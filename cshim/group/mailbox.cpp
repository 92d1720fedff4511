#include "group/mailbox.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/wire.h"
#include "group/matching.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

constexpr size_t kLargestInOffer = 16 << 10;

struct Posted {
  std::shared_ptr<const Request> request;
  std::shared_ptr<Work> work;
  Clock::time_point deadline;
  // Once some rank is lost: the roll call whose answer shows that the counterpart is not on its
  // way.
  int64_t question = 0;
  // Not empty for a refused receive, which has no tensor and no work.
  std::string refusal{};

  const Tensor& tensor() const { return *request->any_tensor(); }
};

struct Offer {
  int64_t sender = 0;
  int64_t number = 0;
  int64_t tag = 0;
  Dtype dtype = 0;
  int64_t count = 0;
  std::string description;
  std::string payload;
  // Not empty for a refused send.
  std::string refusal;
};

// A receive whose receipt is still in this process, which could exit as soon as it ended.
struct Unconfirmed {
  Posted receive;
  uint64_t mark;
  std::optional<Error> error;
};

class MeshMailbox final : public Mailbox {
 public:
  MeshMailbox(Transport& transport, std::shared_ptr<SerialQueue> notifier)
      : transport_(transport), notifier_(std::move(notifier)) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work) override {
    const Clock::time_point deadline = Clock::now() + request->timeout;
    const int64_t peer = request->root;
    Posted posted{std::move(request), std::move(work), deadline};
    {
      const std::lock_guard lock(mutex_);
      team_.health().throw_if_failed();
      ++unfinished_;
      if (posted.request->op == Op::kSend) {
        offer(std::move(posted));
      } else {
        receive(std::move(posted));
      }
    }
    const GonePeers gone = team_.health().gone();
    if (gone.any_lost() || gone.contains(peer) || std::ssize(gone) == team_.size() - 1) on_tick();
  }

  void refuse(Op op, int64_t peer, int64_t tag, const std::string& message) override {
    const std::lock_guard lock(mutex_);
    if (team_.health().failure()) return;
    if (op == Op::kSend) return send_offer(peer, {team_.rank(), 0, tag, 0, 0, "", "", message});
    const auto request = std::make_shared<Request>(op);
    request->root = peer;
    request->tag = tag;
    receive({request, nullptr, Clock::time_point::max(), 0, message});
  }

  bool idle() override { return unfinished_ == 0; }
  bool settled() override { return idle() && *unreleased_ == 0; }

  void stop() override {
    on_tick();
    // Nothing adds a mover after this, as nothing is left to match.
    std::unique_lock<std::mutex>{mutex_}.unlock();
    for (auto& [stream, mover] : movers_) mover.stop();
  }

  bool on_message(int64_t peer, const Message& message) override {
    if (message.topic != Topic::kOffer && message.topic != Topic::kAccept &&
        message.topic != Topic::kReceived) {
      return false;
    }
    Reader in(message.body);
    const int64_t number = in.number();
    const std::lock_guard lock(mutex_);
    if (message.topic == Topic::kOffer) {
      take_offer({peer, number, in.number(), static_cast<Dtype>(in.number()), in.number(),
                  in.text(), in.text(), in.text()});
    } else if (auto entry = sends_.extract(number)) {
      Posted& send = entry.mapped();
      if (message.topic == Topic::kAccept) {
        start_moving(peer, std::move(send));
      } else if (const std::string refusal = in.text(); !refusal.empty()) {
        finish(std::move(send), refusal_by(peer, refusal));
      } else {
        finish(std::move(send), std::nullopt);
      }
    }
    return true;
  }

  void on_tick() override {
    if (idle()) return;
    confirm_receipts();
    if (const auto trouble = find_trouble()) roster_.fail(*trouble);
    const auto failure = team_.health().failure();
    if (!failure) return;
    const std::lock_guard lock(mutex_);
    for_each_posted([&](Posted& posted, int64_t /*peer*/) { finish(std::move(posted), failure); });
    sends_.clear();
    receives_.clear();
    unconfirmed_.clear();
  }

 private:
  template <class Visit>
  void for_each_posted(const Visit& visit) {
    for (auto& [number, send] : sends_) visit(send, send.request->root);
    receives_.for_each([&](Posted& receive) { visit(receive, receive.request->root); });
    for (auto& [sender, queue] : unconfirmed_) {
      for (Unconfirmed& one : queue) visit(one.receive, sender);
    }
  }

  void send_offer(int64_t peer, const Offer& offer) {
    Writer out;
    out.number(offer.number).number(offer.tag).number(offer.dtype).number(offer.count);
    roster_.send(peer, Topic::kOffer,
                 out.text(offer.description).text(offer.payload).text(offer.refusal).bytes());
  }

  void offer(Posted send) {
    const Tensor& tensor = send.tensor();
    std::string payload(tensor.size_in_bytes() <= kLargestInOffer ? tensor.size_in_bytes() : 0, 0);
    if (!payload.empty()) pack(tensor, reinterpret_cast<std::byte*>(payload.data()));
    send_offer(send.request->root, {team_.rank(), ++sends_posted_, send.request->tag, tensor.dtype,
                                    tensor.count, tensor.describe(), std::move(payload), ""});
    sends_.emplace(sends_posted_, std::move(send));
  }

  void receive(Posted posted) {
    const int64_t tag = posted.request->tag;
    const int64_t sender = posted.request->root;
    if (const auto offer = offers_.take(tag, sender)) return match(*offer, std::move(posted));
    // Only a link tells of a departure after all that the sender sent.
    if (sender != DDP_ANY_SOURCE) roster_.reach(sender);
    receives_.add(tag, sender, std::move(posted));
  }

  void take_offer(Offer offer) {
    const int64_t tag = offer.tag;
    const int64_t sender = offer.sender;
    if (auto posted = receives_.take(tag, sender)) return match(offer, *std::move(posted));
    offers_.add(tag, sender, std::move(offer));
  }

  void match(const Offer& offer, Posted posted) {
    const auto answer = [&](Topic topic) {
      return roster_.send(offer.sender, topic,
                          Writer().number(offer.number).text(posted.refusal).bytes());
    };
    if (!posted.refusal.empty()) {
      answer(Topic::kReceived);
      return;
    }
    if (!offer.refusal.empty())
      return finish(std::move(posted), refusal_by(offer.sender, offer.refusal));
    const Tensor& tensor = posted.tensor();
    const bool fits = tensor.dtype == offer.dtype && tensor.count == offer.count;
    if (fits && tensor.size_in_bytes() > kLargestInOffer) {
      answer(Topic::kAccept);
      return start_moving(offer.sender, std::move(posted));
    }
    const uint64_t mark = answer(Topic::kReceived);
    std::optional<Error> error;
    if (fits) {
      unpack(tensor, reinterpret_cast<const std::byte*>(offer.payload.data()));
    } else {
      error = Error(
          DDP_ERROR_MISMATCH,
          {name_rank(offer.sender), " sent ", offer.description, " with tag ", offer.tag,
           ", which does not fit ", name_rank(team_.rank()), "'s recv into ", tensor.describe()},
          {offer.sender});
    }
    if (mark == 0) return finish(std::move(posted), error, offer.sender);
    unconfirmed_[offer.sender].push_back({std::move(posted), mark, error});
  }

  static Error refusal_by(int64_t peer, const std::string& message) {
    return Error(DDP_ERROR_MISMATCH, message, {peer}).as_bystander();
  }

  void confirm_receipts() {
    const std::lock_guard lock(mutex_);
    for (auto& [sender, queue] : unconfirmed_) {
      for (; !queue.empty() && roster_.has_sent(sender, queue[0].mark); queue.pop_front()) {
        finish(std::move(queue[0].receive), queue[0].error, sender);
      }
    }
  }

  // Both ends queue a stream's messages in the order in which the receiver accepted them.
  void start_moving(int64_t peer, Posted posted) {
    const Op op = posted.request->op;
    SerialQueue& mover = movers_.try_emplace({peer, op}, "ddpffi-p2p").first->second;
    mover.post([this, peer, op, posted = std::move(posted)]() mutable {
      std::optional<Error> error;
      try {
        move(peer, *posted.request);
      } catch (...) {
        error = roster_.fail(current_error());
      }
      finish(std::move(posted), error, op == Op::kRecv ? peer : -1);
    });
  }

  void move(int64_t peer, const Request& request) {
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

  void finish(Posted posted, const std::optional<Error>& error, int64_t sender = -1) {
    if (!posted.work) return;
    ++*unreleased_;
    --unfinished_;
    posted.work->finish(error ? std::optional(error->during(posted.request->name())) : error,
                        error ? -1 : sender);
    // This may be the last hold on a Python tensor, whose release must not stall the mesh.
    notifier_->post([posted = std::move(posted), unreleased = unreleased_]() mutable {
      posted = {};
      --*unreleased;
    });
  }

  // A loss dooms every message, but for one whose counterpart was on its way already.
  bool is_doomed(Posted& posted, int64_t peer, const GonePeers& gone,
                 std::map<int64_t, int64_t>& asked) {
    if (peer == DDP_ANY_SOURCE) return gone.any_lost() || std::ssize(gone) == team_.size() - 1;
    if (gone.contains(peer) || !gone.any_lost()) return gone.contains(peer);
    if (posted.question == 0) {
      if (!asked.contains(peer)) asked[peer] = roster_.ask(peer);
      posted.question = asked[peer];
    }
    return roster_.answer_of(peer, posted.question).has_value();
  }

  std::optional<Error> find_trouble() {
    const GonePeers gone = team_.health().gone();
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    std::map<int64_t, int64_t> asked;
    bool any_doomed = false;
    const Posted* first_due = nullptr;
    // Of all that run out about now, since the first of them may itself be waiting for another.
    std::set<int64_t> late;
    for_each_posted([&](Posted& posted, int64_t peer) {
      if (!posted.work) return;
      any_doomed = any_doomed || (!gone.empty() && is_doomed(posted, peer, gone, asked));
      if (posted.deadline > now + kPollInterval) return;
      if (first_due == nullptr || posted.deadline < first_due->deadline) first_due = &posted;
      late.insert(peer);
    });
    const bool has_run_out = first_due != nullptr && first_due->deadline <= now;
    if (any_doomed || (has_run_out && gone.any_lost())) return gone.blame();
    if (!has_run_out) return std::nullopt;
    const Request& request = *first_due->request;
    return timeout_error(
        concat(request.name(), " with tag ", request.tag), request.timeout,
        late.contains(DDP_ANY_SOURCE) ? team_.others() : Ranks(late.begin(), late.end()));
  }

  Transport& transport_;
  const Team& team_ = transport_.team();
  Roster& roster_ = team_.roster();
  std::shared_ptr<SerialQueue> notifier_;
  std::atomic<int64_t> unfinished_{0};
  // Shared, since the notifier may outlive this.
  std::shared_ptr<std::atomic<int64_t>> unreleased_ = std::make_shared<std::atomic<int64_t>>();

  std::mutex mutex_;
  int64_t sends_posted_ = 0;
  std::map<int64_t, Posted> sends_;
  WaitingList<Posted> receives_;
  WaitingList<Offer> offers_;
  std::map<int64_t, std::deque<Unconfirmed>> unconfirmed_;
  std::map<std::pair<int64_t, Op>, SerialQueue> movers_;
};

}  // namespace

std::unique_ptr<Mailbox> make_mailbox(Transport& transport, std::shared_ptr<SerialQueue> notifier) {
  return std::make_unique<MeshMailbox>(transport, std::move(notifier));
}

}  // namespace ddpffi
