// This rank's links to the others of its job, which a group shares with all its subgroups.
//
// A link is made when someone first wants it, and always by the higher rank, so that a pair never
// has two. The lower rank knocks: it connects only to ask for that, and to learn if nobody is
// there.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/waiting.h"
#include "control/message.h"
#include "control/topology.h"
#include "net/channel.h"

namespace ddpffi {

class Mesh : public std::enable_shared_from_this<Mesh> {
 public:
  // A group. It is called on the mesh's thread, with none of the locks that sending takes.
  class User {
   public:
    virtual void on_message(int64_t peer, Message message) = 0;
    // After the peer's last message. `fate` completes "rank 2 ...".
    virtual void on_link_end(int64_t peer, const std::string& fate) = 0;
    // Several times a second, after wake(), and when a link has been made or has caught up.
    virtual void on_tick() = 0;
    virtual void on_mesh_error(const Error& error) = 0;

   protected:
    ~User() = default;
  };

  // Either listener may be empty.
  Mesh(int64_t rank, Topology topology, Fd unix_listener, Fd tcp_listener);

  const Topology& topology() const { return topology_; }

  // Messages go to the user with their sender's `id`, and are dropped if there is none. It hears
  // of the links that have ended already.
  void attach(uint64_t id, User& user);
  // No call to the user is running after this. The last to go closes the links.
  void detach(uint64_t id);

  // Asks for links that these peers are about to ask for too. Refuses if descriptors would run out.
  void expect(const Ranks& peers);
  void reach(int64_t peer);
  // Whether the link has been asked for, by either end; and whether it has been made.
  bool knows(int64_t peer);
  bool is_linked(int64_t peer);
  // Whether it has ended or cannot be made. Its last message has been handed over by then.
  bool has_link_ended(int64_t peer);
  // Keeps the TCP port taken after the links have closed. A rank that was left out, and that found
  // the port free, would think that this process had exited.
  void keep_port() { keeps_port_ = true; }

  // Never blocks, and a dead peer is no error. Returns a mark for has_sent, which may be 0.
  uint64_t send(int64_t peer, uint64_t id, Topic topic, std::string_view body, int attachment);
  // Whether that message has left this process, so that the process may exit.
  bool has_sent(int64_t peer, uint64_t mark);
  void wake();

 private:
  enum class Source : uint8_t { kWakeup, kListener, kCaller, kLink, kKnock, kProcess };

  struct Peer {
    Channel link;
    Channel knock;
    // A pidfd tells of a death even if some child of the dead rank holds its socket open.
    Fd process;
    bool looked_for_process = false;
    bool link_is_backed_up = false;
    Clock::time_point dial_at;
    std::optional<std::string> fate;
  };
  // A connection that has yet to say who made it.
  struct Caller {
    Fd socket;
    std::string greeting;
    Clock::time_point since;
  };

  // With `mutex_` held.
  Peer& want(int64_t peer, Millis patience);
  void flush(int64_t rank, Peer& peer);
  void watch(int operation, const Fd& descriptor, Source source, int64_t number, bool writing);
  void unwatch(const Fd& descriptor);

  // On the mesh's thread.
  void serve();
  void turn();
  Peer& peer_of(int64_t rank);
  void dial_those_due();
  void dial(int64_t rank, Peer& peer);
  void hear_callers();
  bool hear(Caller& caller);
  void set_link(int64_t rank, Fd socket);
  void hear_knock(int64_t rank);
  void read_link(int64_t rank, bool process_ended);
  void end_link(int64_t rank, int error_number);
  void tell_users(const std::function<void(User&)>& tell);
  void close_links();

  const int64_t rank_;
  const Topology topology_;
  const Fd epoll_;
  const Fd wakeup_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> keeps_port_{false};
  std::thread thread_;

  // Only the mesh's thread uses these.
  Fd unix_listener_;
  Fd tcp_listener_;
  int64_t unlinked_locals_ = 0;
  std::map<int, Caller> callers_;
  Clock::time_point next_tick_;

  // Held during calls to users, which may detach.
  std::recursive_mutex users_mutex_;
  std::map<uint64_t, User*> users_;

  // For the map, and for each peer's sockets, outbox and fate.
  std::mutex mutex_;
  std::map<int64_t, Peer> peers_;
  std::set<int64_t> undialed_;
};

}  // namespace ddpffi
