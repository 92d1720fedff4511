// Sends and receives between ddpffi's own ranks.
//
// A send starts with an RTS packet. A small message is eager: its data travels inside the RTS. A
// large one moves only after the receiver's CTS, so it is never buffered. An ack ends the send.
//
// Within a host, the first pieces of a large message follow the RTS at once. If the receive is
// already posted, the receiver keeps these early pieces, which saves a round trip. Otherwise it
// drops them, and they are sent again.
//
// A thread that waits for a message polls the links or the shm FIFO itself. Otherwise the mesh's
// thread reads the links, and a progress thread polls the FIFO while messages are pending.
//
// matching.cpp pairs sends with receives. within_host.cpp and between_hosts.cpp move large
// messages, and wait for any.
#pragma once

#include <list>

#include "base/process.h"
#include "p2p/gloo_stream.h"
#include "p2p/interface.h"
#include "p2p/match_queue.h"
#include "p2p/send_queue.h"

namespace ddpffi {

class P2pEngine final : public P2p {
 public:
  // `notifier` releases the tensors of messages that end on the library's threads.
  P2pEngine(Transport& transport, std::shared_ptr<Executor> notifier)
      : transport_(transport), notifier_(std::move(notifier)) {}

  void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
            bool is_awaited) override;
  void refuse(Op op, int64_t peer, int64_t tag, const std::string& message) override;
  P2p::Unfinished unfinished(bool with_c10d) override;
  Backlog backlog() override;
  void cancel_receives(bool with_c10d, const Error& error) override;
  void refuse_unreceived(const std::string& message) override;
  bool settled() override;
  void stop() override;
  void progress(Work& work, bool may_block) override;
  void progress_in_background() override;
  bool on_message(int64_t peer, const Message& message) override;
  void on_tick() override;

 private:
  static constexpr size_t kMaxEagerSize = 16 << 10;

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
    std::optional<RunningTime> moving_since{};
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

  void post_send(Posted&& send, bool is_awaited);
  void post_receive(Posted&& posted);
  void read_packet(int64_t peer, Topic topic, std::string_view packet);
  void match(int64_t sender, std::string_view packet, Posted&& posted, bool was_posted_first);
  void acknowledge(int64_t sender, int64_t send_id, Posted&& receive,
                   std::optional<Error> error = {});
  void start_transfer(int64_t peer, int64_t send_id, Posted posted, size_t moved = 0);
  // A send needs no thread once Gloo has it, since the receiver's ack ends it.
  void start_on_gloo(int64_t peer, int64_t send_id, Posted posted);
  void leave_to_background(const Posted& posted);
  void end_receive(Posted receive, const std::optional<Error>& error);
  void take_piece(int64_t sender, std::string_view piece);
  // Returns how much of `rest` it sent.
  size_t send_piece(int64_t peer, Topic topic, Bytes rest);
  void send_early_pieces(int64_t peer, Posted& send);
  bool send_pieces();
  // Does whatever can be done without waiting. Returns whether it did anything.
  bool advance();
  void finish(Posted&& posted, const std::optional<Error>& error, int64_t sender = -1);
  void release(Posted posted);
  void fail_all(const Error& failure);
  void for_each_posted(const std::function<void(Posted&, int64_t peer)>& visit);

  // These methods are called without the lock.

  bool idle() const { return unfinished_ == 0; }

  bool may_be_remote(const Request& request) const;
  void progress_on_links(Work& work, bool may_block);
  // Returns false if the stream takes so long that this thread must be able to be interrupted.
  bool wait_for_stream(Posted posted);
  void progress_on_fifo(Work& work);
  bool progress_once();
  void schedule_progress(Executor::Schedule schedule);
  void progress_until_idle();
  std::optional<Error> find_failure();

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

}  // namespace ddpffi
