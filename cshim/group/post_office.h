// The mailbox of ddpffi's own ranks.
//
// A sender offers its message, and a small one travels inside the offer. A large one moves once its
// receive has accepted it, so nothing large is ever buffered. A receipt ends the send.
//
// Within a host, the first pieces follow the offer at once. A receiver that is waiting takes them,
// which saves a round trip. Any other drops them, and they are sent again.
//
// The mesh's thread reads what comes from other hosts. The postbox has no thread of its own:
// whoever waits for a message tends it, and the backlog does when nobody waits.
#pragma once

#include <list>

#include "group/backlog.h"
#include "group/courier.h"
#include "group/mailbox.h"
#include "group/matching.h"
#include "tensor/layout.h"

namespace ddpffi {

class PostOffice final : public Mailbox {
 public:
  PostOffice(Transport& transport, std::shared_ptr<SerialQueue> notifier)
      : transport_(transport), notifier_(std::move(notifier)) {}

  // post_office.cpp
  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
            bool is_awaited) override;
  void refuse(Op op, int64_t peer, int64_t tag, const std::string& message) override;
  bool on_message(int64_t peer, const Message& message) override;
  void refuse_unreceived(const std::string& message) override;
  bool settled() override;

  // tending.cpp
  bool idle() override { return unfinished_ == 0; }
  Unfinished unfinished(bool with_c10d) override;
  void cancel_receives(bool with_c10d, const Error& error) override;
  void stop() override;
  void lend_a_hand(Work& work, bool may_block) override;
  void hurry() override;
  void on_tick() override;

 private:
  static constexpr size_t kLargestInOffer = 16 << 10;

  // The start of an offer. The shape follows, and then the small message or the reason for
  // refusing.
  struct OfferHead {
    int64_t number;
    int64_t tag;
    int64_t count;
    // See Request::value_count. -1 for a tensor.
    int64_t value_count;
    Dtype dtype;
    int16_t dimensions;
    bool is_refusal;
  };
  struct Posted {
    const Tensor& tensor() const { return *request->any_tensor(); }
    Clock::time_point deadline() const;

    std::shared_ptr<const Request> request;
    // Null for a refused receive, which has no tensor either.
    std::shared_ptr<Work> work;
    // After a loss: the roll call whose answer shows that the counterpart is not on its way.
    int64_t question = 0;
    std::string refusal{};
    // Of a send: the bytes that went as early pieces.
    size_t early = 0;
  };
  // A large message on its way through the postbox.
  struct Stream {
    Posted posted;
    int64_t number;
    Dense dense;
    size_t moved = 0;
  };
  // A receive whose receipt is still in this process, which could exit as soon as it ended.
  struct Unconfirmed {
    Posted receive;
    uint64_t mark;
    std::optional<Error> error;
  };
  // Holds the lock, and afterwards lets go of the tensors of what has ended meanwhile.
  class Locked;

  // post_office.cpp, with the lock held.
  void offer(Posted send);
  void receive(Posted posted);
  void read_letter(int64_t peer, Topic topic, std::string_view letter);
  Error describe_misfit(int64_t sender, const OfferHead& head, std::string_view shape,
                        const Request& receive) const;
  void match(int64_t sender, std::string_view offer, Posted posted, bool is_waiting);
  uint64_t answer(int64_t sender, Topic topic, int64_t number, std::string_view remark = {});
  void confirm(int64_t sender, int64_t number, Posted receive, std::optional<Error> error = {});
  void start_moving(int64_t peer, int64_t number, Posted posted, size_t moved = 0);
  void take_piece(int64_t sender, std::string_view piece);
  size_t send_piece(int64_t peer, Topic topic, Bytes rest);
  bool send_pieces();
  // Does whatever can be done without waiting. Returns whether that was anything.
  bool advance();
  void finish(Posted posted, const std::optional<Error>& error, int64_t sender = -1);
  // Without the lock.
  void move_far(int64_t peer, const Request& request);

  // tending.cpp
  bool tend();
  void arrange_tending(Backlog::Pace pace);
  void tend_until_idle();
  void for_each_posted(const std::function<void(Posted&, int64_t peer)>& visit);
  bool is_doomed(Posted& posted, int64_t peer, const GonePeers& gone,
                 std::map<int64_t, int64_t>& asked);
  std::optional<Error> find_trouble();

  Transport& transport_;
  const Team& team_ = transport_.team();
  Roster& roster_ = team_.roster();
  Postbox* const postbox_ = transport_.postbox();
  const std::shared_ptr<SerialQueue> notifier_;

  std::atomic<int64_t> unfinished_{0};
  // Lists of ended messages that the notifier, which may outlive this, has yet to let go.
  const std::shared_ptr<std::atomic<int>> unreleased_ = std::make_shared<std::atomic<int>>();
  // Threads that tend the postbox while they wait for their work.
  std::atomic<int> waiters_{0};
  std::atomic<bool> tending_is_arranged_{false};
  // Something waits for room in the postbox.
  std::atomic<bool> has_output_{false};

  std::mutex mutex_;
  Courier courier_{roster_, postbox_};
  int64_t sends_posted_ = 0;
  std::map<int64_t, Posted> sends_;
  WaitingList<Posted> receives_;
  WaitingList<std::pair<int64_t, std::string>> offers_;
  // By peer, in the order in which the receiver accepted them.
  std::map<int64_t, std::list<Stream>> outgoing_;
  std::map<int64_t, std::list<Stream>> incoming_;
  // By sender: whether the early pieces of its last offer are taken.
  std::vector<bool> takes_early_ = std::vector<bool>(team_.size());
  std::map<int64_t, std::deque<Unconfirmed>> unconfirmed_;
  std::map<std::pair<int64_t, Op>, SerialQueue> movers_;
  std::vector<Posted> ended_;

  Backlog tender_{"ddpffi-post"};
};

class PostOffice::Locked {
 public:
  explicit Locked(PostOffice& office) : office_(office) { office.mutex_.lock(); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

 private:
  PostOffice& office_;
};

}  // namespace ddpffi
