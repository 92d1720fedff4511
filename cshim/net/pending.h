// Accepted connections whose peers have yet to show who they are.
//
// Anyone can make these, so their number, their time and their memory are limited. At the limit,
// the host with the most connections loses its oldest, so that one host cannot keep others out.
#pragma once

#include <functional>
#include <map>

#include "base/waiting.h"
#include "net/channel.h"

namespace ddpffi {

struct PendingConnection {
  Channel channel;
  // The peer's numeric address. Empty for a process of this host and user, which counts toward no
  // limit but that on time.
  std::string host;
  RunningTime since = running_time();
};

class PendingConnections {
 public:
  // Gets a connection that has just been read from. It returns false to go on waiting. If it
  // returns true, the connection is closed, unless it has moved the channel away.
  using Judge = std::function<bool(PendingConnection&)>;
  // Runs before a connection is closed, to take its socket out of an epoll set.
  using OnClose = std::function<void(const Fd&)>;

  // `expected` is how many rightful peers may connect at once.
  PendingConnections(int64_t expected, Judge judge, OnClose on_close);

  bool empty() const { return connections_.empty(); }
  bool has_ample_room() const { return std::ssize(connections_) < limit_ / 2; }
  int64_t count_of_own_user() const;

  // The connection is examined at once.
  void add(PendingConnection connection);
  // Reads what has come on that socket, if it is still pending, and calls the judge.
  void examine(int descriptor);
  // Call this now and then, since it also closes the connections whose time is over.
  void examine_all();
  void clear();

 private:
  void close(int descriptor);
  void enforce_limit();

  const int64_t limit_;
  const Millis timeout_;
  const Judge judge_;
  const OnClose on_close_;
  std::map<int, PendingConnection> connections_;
};

}  // namespace ddpffi
