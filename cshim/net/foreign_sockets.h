// The TCP sockets that Gloo and c10d open in this process, which neither of them gives out.
#pragma once

#include <map>

#include "base/error.h"
#include "base/waiting.h"
#include "net/address.h"

namespace ddpffi {

// Whether this process listens on that port.
bool listens_on(int64_t port);
// The ends of a connection that this process has to one of those addresses, if it has any.
std::optional<Route> find_connection_to(const std::vector<SocketAddress>& addresses);

// The ports of one Gloo context. They are recognised as the `sockaddr`s that occur in the values
// which its ranks exchange as they connect, so the rest of those values' layout does not matter.
// Any thread may use it.
class GlooPorts {
 public:
  void note_own(std::string_view value);
  // `rank` is the one to blame if that port is blocked, or -1.
  void note_peers(std::string_view value, int64_t rank);

  // Call this again and again while Gloo connects, since Gloo itself waits for many minutes. Throws
  // DDP_ERROR_PEER_LOST once a peer's port has not answered for connect_timeout().
  void throw_if_blocked();
  // The same error for a firewall that answers, if Gloo's message is about a peer's port.
  std::optional<Error> explain(std::string_view gloo_message);
  // Call this once Gloo has all its connections. Gloo goes on listening, with no limit on the
  // connections that strangers make, so this has the kernel refuse them.
  void close_own();

 private:
  // Nothing if the address is not a peer's. It needs `mutex_` held.
  std::optional<Error> blame(const SocketAddress& address, int error_number) const;

  std::mutex mutex_;
  // The descriptor and the inode of each listener. Some of Gloo's releases close theirs.
  std::map<int, ino_t> listeners_;
  std::multimap<int64_t, std::string> peers_values_;
  Deadline next_look_{kPollInterval};
  // By address, for the connections that have had no answer yet.
  std::map<std::string, RunningTime> first_seen_;
};

}  // namespace ddpffi
