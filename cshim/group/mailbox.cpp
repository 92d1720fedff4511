#include "group/mailbox.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "base/wire.h"
#include "tensor/layout.h"

namespace ddpffi {
namespace {

constexpr size_t kLargestInOffer = 16 << 10;

struct Posted {
  std::shared_ptr<const Request> request;
  std::shared_ptr<Work> work;
  Clock::time_point deadline;
  int64_t number = 0;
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

  bool suits(const Posted& receive) const {
    const Request& request = *receive.request;
    return request.tag == tag && (request.root == sender || request.root == DDP_ANY_SOURCE);
  }
};

class MeshMailbox final : public Mailbox {
 public:
  MeshMailbox(Mesh& mesh, Transport& transport, std::shared_ptr<SerialQueue> notifier)
      : mesh_(mesh), transport_(transport), notifier_(std::move(notifier)) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work) override {
    const Clock::time_point deadline = Clock::now() + request->timeout;
    Posted posted{std::move(request), std::move(work), deadline};
    {
      const std::lock_guard lock(mutex_);
      mesh_.health().throw_if_failed();
      ++unfinished_;
      if (posted.request->op == Op::kSend) {
        offer(std::move(posted));
      } else {
        receive(std::move(posted));
      }
    }
    if (mesh_.health().troubled()) on_tick();
  }

  void refuse(Op op, int64_t peer, int64_t tag, const std::string& message) override {
    const std::lock_guard lock(mutex_);
    if (mesh_.health().failure()) return;
    if (op == Op::kSend) return send_offer(peer, {mesh_.rank(), 0, tag, 0, 0, "", "", message});
    const auto request = std::make_shared<Request>(op);
    request->root = peer;
    request->tag = tag;
    receive({request, nullptr, Clock::time_point::max(), 0, message});
  }

  bool idle() override { return unfinished_ == 0; }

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
    } else if (auto send = take(sends_, [&](auto& other) { return other.number == number; })) {
      if (message.topic == Topic::kAccept) {
        start_moving(peer, *std::move(send));
      } else if (const std::string refusal = in.text(); !refusal.empty()) {
        finish(*std::move(send), Error(DDP_ERROR_MISMATCH, refusal, {peer}));
      } else {
        finish(*std::move(send), std::nullopt);
      }
    }
    return true;
  }

  void on_tick() override {
    if (idle()) return;
    if (const auto trouble = find_trouble()) mesh_.fail(*trouble);
    const auto failure = mesh_.health().failure();
    if (!failure) return;
    const std::lock_guard lock(mutex_);
    for (auto* list : {&sends_, &receives_}) {
      for (Posted& posted : *list) finish(std::move(posted), failure);
      list->clear();
    }
  }

 private:
  template <class Item, class Matches>
  static std::optional<Item> take(std::list<Item>& list, const Matches& matches) {
    const auto found = std::ranges::find_if(list, matches);
    if (found == list.end()) return std::nullopt;
    std::optional<Item> item = std::move(*found);
    list.erase(found);
    return item;
  }

  void send_offer(int64_t peer, const Offer& offer) {
    Writer out;
    out.number(offer.number).number(offer.tag).number(offer.dtype).number(offer.count);
    mesh_.send(peer, Topic::kOffer,
               out.text(offer.description).text(offer.payload).text(offer.refusal).bytes());
  }

  void offer(Posted send) {
    const Tensor& tensor = send.tensor();
    std::string payload(tensor.size_in_bytes() <= kLargestInOffer ? tensor.size_in_bytes() : 0, 0);
    if (!payload.empty()) pack(tensor, reinterpret_cast<std::byte*>(payload.data()));
    send.number = ++sends_posted_;
    send_offer(send.request->root, {mesh_.rank(), send.number, send.request->tag, tensor.dtype,
                                    tensor.count, tensor.describe(), std::move(payload), ""});
    sends_.push_back(std::move(send));
  }

  void receive(Posted posted) {
    if (const auto offer = take(offers_, [&](const Offer& other) { return other.suits(posted); })) {
      match(*offer, std::move(posted));
    } else {
      receives_.push_back(std::move(posted));
    }
  }

  void take_offer(Offer offer) {
    if (auto posted = take(receives_, [&](const Posted& other) { return offer.suits(other); })) {
      match(offer, *std::move(posted));
    } else {
      offers_.push_back(std::move(offer));
    }
  }

  void match(const Offer& offer, Posted posted) {
    const auto answer = [&](Topic topic) {
      mesh_.send(offer.sender, topic, Writer().number(offer.number).text(posted.refusal).bytes());
    };
    if (!posted.refusal.empty()) return answer(Topic::kReceived);
    if (!offer.refusal.empty()) {
      return finish(std::move(posted), Error(DDP_ERROR_MISMATCH, offer.refusal, {offer.sender}));
    }
    const Tensor& tensor = posted.tensor();
    const bool fits = tensor.dtype == offer.dtype && tensor.count == offer.count;
    const bool is_large = fits && tensor.size_in_bytes() > kLargestInOffer;
    answer(is_large ? Topic::kAccept : Topic::kReceived);
    if (is_large) {
      start_moving(offer.sender, std::move(posted));
    } else if (fits) {
      unpack(tensor, reinterpret_cast<const std::byte*>(offer.payload.data()));
      finish(std::move(posted), std::nullopt, offer.sender);
    } else {
      const Error error(
          DDP_ERROR_MISMATCH,
          concat("rank ", offer.sender, " sent ", offer.description, " with tag ", offer.tag,
                 ", which does not fit rank ", mesh_.rank(), "'s recv into ", tensor.describe()),
          {offer.sender});
      finish(std::move(posted), error);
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
        error = mesh_.fail(current_error());
      }
      finish(std::move(posted), error, op == Op::kRecv && !error ? peer : -1);
    });
  }

  void move(int64_t peer, const Request& request) {
    Watch watch(mesh_, request.name(), request.timeout);
    if (request.op == Op::kSend) {
      const Dense dense(request.inputs[0], Dense::kValues);
      transport_.send(watch, peer, dense.bytes());
      // Otherwise our exit could cut off bytes that are still in a socket's buffer.
      mesh_.receive({peer}, Topic::kDelivered, watch);
    } else {
      const Dense dense(request.outputs[0], Dense::kAnything);
      transport_.receive(watch, peer, dense.bytes());
      mesh_.send(peer, Topic::kDelivered, {});
      dense.write_back();
    }
  }

  void finish(Posted posted, const std::optional<Error>& error, int64_t sender = -1) {
    if (!posted.work) return;
    --unfinished_;
    posted.work->finish(error, sender);
    // This may be the last hold on a Python tensor, whose release must not stall the mesh.
    notifier_->post([posted = std::move(posted)] {});
  }

  Ranks peers_of(const Request& request) const {
    return request.root == DDP_ANY_SOURCE ? mesh_.others() : Ranks{request.root};
  }

  // Of all that run out by then, since the first of them may itself be waiting for another.
  Ranks late_peers(Clock::time_point by) const {
    std::set<int64_t> late;
    for (const auto* list : {&sends_, &receives_}) {
      for (const Posted& posted : *list) {
        if (posted.deadline > by) continue;
        for (const int64_t peer : peers_of(*posted.request)) late.insert(peer);
      }
    }
    return {late.begin(), late.end()};
  }

  std::optional<Error> find_trouble() {
    const GonePeers gone = mesh_.health().gone();
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    const auto is_gone = [&](int64_t peer) { return gone.contains(peer); };
    for (const auto* list : {&sends_, &receives_}) {
      for (const Posted& posted : *list) {
        if (!posted.work || (gone.empty() && now < posted.deadline)) continue;
        const Request& request = *posted.request;
        if (std::ranges::all_of(peers_of(request), is_gone) || gone.doom({})) return gone.blame();
        if (now >= posted.deadline) {
          if (gone.any_lost()) return gone.blame();
          return timeout_error(concat(request.name(), " with tag ", request.tag), request.timeout,
                               late_peers(now + kPollInterval));
        }
      }
    }
    return std::nullopt;
  }

  Mesh& mesh_;
  Transport& transport_;
  std::shared_ptr<SerialQueue> notifier_;
  std::atomic<int64_t> unfinished_{0};

  std::mutex mutex_;
  int64_t sends_posted_ = 0;
  std::list<Posted> sends_;
  std::list<Posted> receives_;
  std::list<Offer> offers_;
  std::map<std::pair<int64_t, Op>, SerialQueue> movers_;
};

}  // namespace

std::unique_ptr<Mailbox> make_mailbox(Mesh& mesh, Transport& transport,
                                      std::shared_ptr<SerialQueue> notifier) {
  return std::make_unique<MeshMailbox>(mesh, transport, std::move(notifier));
}

}  // namespace ddpffi
