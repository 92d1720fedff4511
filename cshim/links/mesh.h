// This rank's links to the others of its job, which a group shares with all its subgroups.
//
// A link is made when either end first needs it, and always by the higher rank, so that a pair
// never has two. The lower rank sends a connect request: a temporary connection that asks the
// higher rank for the link, and that fails if the higher rank is gone. A link that has ended stays
// so, unless an end asks for a new one. A pair's links are numbered, and a later one ends an
// earlier.
//
// A Unix socket admits only the same user, and a TCP connection starts with a TLS handshake on the
// key. A greeting with the receiver's secret follows, which shows that the sender is of this group.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/poll.h"
#include "base/spinning.h"
#include "links/ack_delay.h"
#include "links/link_poller.h"
#include "links/message.h"
#include "links/topology.h"
#include "links/vote_log.h"
#include "net/key.h"
#include "net/pending.h"

namespace ddpffi {

class Mesh : public std::enable_shared_from_this<Mesh> {
 public:
  // The parts of a message's body.
  using Parts = std::initializer_list<std::string_view>;
  // With kWithNext, the caller must soon send another message to the same peer.
  enum Flush : uint8_t { kNow, kWithNext };

  // A group that uses the mesh. Its methods run one at a time, on the mesh's thread or in
  // poll_until(), and may call send().
  class User {
   public:
    virtual void on_message(int64_t peer, Message message) = 0;
    // Runs after the peer's last message. `end_reason` completes the sentence "rank 2 ...".
    virtual void on_link_end(int64_t peer, const std::string& end_reason) = 0;
    // Runs several times a second, after wake(), and when a link is made or can take more bytes.
    virtual void on_tick() = 0;
    virtual void on_mesh_error(const Error& error) = 0;

   protected:
    ~User() = default;
  };

  // While this lasts, the mesh's thread reads the links whenever no other thread is polling them.
  class Sleeper {
   public:
    explicit Sleeper(Mesh& mesh) : mesh_(mesh) {
      ++mesh.sleepers_;
      mesh.stop_polling();
    }
    Sleeper(const Sleeper&) = delete;
    Sleeper& operator=(const Sleeper&) = delete;
    ~Sleeper() { --mesh_.sleepers_; }

   private:
    Mesh& mesh_;
  };

  // Either listener may be empty. With a null `key`, TCP links have no TLS.
  Mesh(int64_t rank, Topology topology, Fd unix_listener, Fd tcp_listener, std::shared_ptr<Key> key,
       VoteLog vote_log);

  const Topology& topology() const { return topology_; }
  VoteLog& vote_log() { return vote_log_; }
  bool is_closed() const { return stopping_; }

  // A message goes to the user whose `id` its sender gave, and is dropped if there is none. A new
  // user is told at once of the links that have already ended.
  void attach(uint64_t id, uint64_t lineage, User& user);
  // When this returns, no method of the user is running. Detaching the last user closes the links.
  void detach(uint64_t id, uint64_t lineage);
  // A kMembership message is addressed to a lineage: a group and all its successors. While one of
  // them is attached, each peer's newest message is kept for this call.
  std::map<int64_t, std::string> take_membership_messages(uint64_t lineage);

  // Asks for links that these peers are about to ask for too. Refuses if descriptors would run out.
  void expect(const Ranks& peers);
  // Asks for a link at once.
  void reach(int64_t peer) { peer_of(peer); }
  // Whether either end has asked for the link.
  bool knows(int64_t peer);
  bool is_linked(int64_t peer);
  // Whether the link has ended or cannot be made. If so, its last message has been delivered.
  bool has_link_ended(int64_t peer);
  // The longest round trip of any link, when that link is idle.
  Micros longest_round_trip();
  // How many links to the peer have ended, or could not be made.
  int64_t link_failures(int64_t peer);
  // Asks for a new link to a rank of another host, if the last has ended. Messages may have been
  // lost in between, so users that were told of that end must not trust the new link.
  void relink(int64_t peer);

  // Never blocks, and a dead peer is no error. Returns a mark for has_sent, or 0 if there is
  // nothing left to wait for.
  uint64_t send(int64_t peer, uint64_t id, Topic topic, Parts body, Flush when, int attachment);
  // Whether that message has left this process, so that the process may exit.
  bool has_sent(int64_t peer, uint64_t mark);
  void wake();

  // Reads the links on the calling thread until `is_done`, if that is likely to be soon. Returns
  // whether it is done. `id` is the caller's. Hold no lock that a user's method takes.
  bool poll_until(uint64_t id, const std::function<bool()>& is_done);
  // Call this before relying on the mesh's thread to read the links at once.
  void stop_polling();

 private:
  enum class Source : uint8_t {
    kWakeup,
    kListener,
    kPendingConnection,
    kLinks,
    kLinksTimer,
    kLink,
    kConnectRequest,
    kProcess
  };

  struct Peer {
    Channel link;
    Channel connect_request;
    // A pidfd tells of a death even if some child of the dead rank holds its socket open.
    Fd process;
    bool looked_for_process = false;
    bool link_is_backed_up = false;
    AckDelay ack_delay;
    Clock::time_point dial_at;
    RunningTime dialed_at;
    std::optional<std::string> end_reason;

    // These three outlast a link.
    int64_t link_number = 0;
    int64_t failures = 0;
    // The bytes given to earlier links, from which the marks of has_sent go on counting.
    uint64_t earlier_bytes = 0;
  };
  struct Mailbox {
    int64_t users = 0;
    std::map<int64_t, std::string> newest;
  };

  // These two need `mutex_` held.
  Peer& want(int64_t peer, Millis dial_delay);
  void flush(int64_t rank, Peer& peer, bool more_follows = false);

  Peer& peer_of(int64_t rank);
  void push_delayed_ack();
  void epoll_control(int operation, const Fd& descriptor, Source source, int64_t number,
                     bool writing);
  void epoll_remove(const Fd& descriptor);

  void serve();
  void poll_once();

  // These need `users_mutex_` held.
  void report_error();
  void read_ready_links();
  void end_silent_links();
  void dial_those_due();
  void dial(int64_t rank, Peer& peer);
  void start_link(int64_t rank, int64_t link_number);
  void accept_connections();
  void accept_from_listener(const Fd& listener);
  Channel open_channel(Fd socket, bool is_tcp, Tls::Role role) const;
  bool read_greeting(PendingConnection& pending);
  void set_link(int64_t rank, Channel channel);
  void read_connect_request(int64_t rank);
  void read_link(int64_t rank, bool process_ended);
  void end_link(int64_t rank, int error_number);
  void end_link(int64_t rank, const std::string& end_reason);
  void tell_users(const std::function<void(User&)>& tell);
  void close_links();

  const int64_t rank_;
  const Topology topology_;
  const std::shared_ptr<Key> key_;
  VoteLog vote_log_;
  const Fd epoll_;
  const Fd wakeup_;
  LinkPoller link_poller_{epoll_, static_cast<uint8_t>(Source::kLinks),
                          static_cast<uint8_t>(Source::kLinksTimer)};
  Spinning spinning_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::thread thread_;

  // Held while the links are read, and during calls to users, which may detach. It guards the rest
  // down to `mutex_`.
  std::recursive_mutex users_mutex_;
  Fd unix_listener_;
  Fd tcp_listener_;
  int64_t unlinked_locals_ = 0;
  PendingConnections pending_;
  Clock::time_point next_examination_;
  Clock::time_point next_tick_;
  Deadline next_look_at_hosts_{2 * kPollInterval};
  std::map<uint64_t, User*> users_;
  std::map<uint64_t, Mailbox> mailboxes_;

  // Guards these four, including each peer's sockets, outbox and end reason.
  std::mutex mutex_;
  std::map<int64_t, Peer> peers_;
  std::set<int64_t> undialed_;
  std::set<int64_t> to_relink_;
  // The peer for which the kernel is keeping an acknowledgement. See AckDelay.
  std::optional<int64_t> delayed_ack_;
};

}  // namespace ddpffi
