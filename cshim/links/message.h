// What ranks tell each other over links. Large data travels over a Transport instead.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"

namespace ddpffi {

enum class Topic : uint8_t {
  kCall,        // Part of a collective. All ranks send these in the same order.
  kStore,       // Keys for Gloo's own set-up.
  kPairStore,   // The same for a Gloo between two ranks, which may be set up at any time.
  kRts,         // A send has been posted.
  kCts,         // The receive of a large message has been posted.
  kAck,         // A message has been received or refused.
  kPiece,       // Part of a large message, in a shm FIFO.
  kEarlyPiece,  // The same, sent before the receive is known to be posted.
  kPart,        // A collective's data for one peer, if it is too small for Gloo.
  kStallQuery,  // What the receiver is doing, and whom it waits for.
  kStallReply,
  kProgressQuery,  // How many steps the receiver has taken. Holds the query's number.
  kProgressReply,
  kDeparture,   // A rank has died, failed or left.
  kRelayed,     // Holds another message, on its way through the hosts' leaders.
  kMembership,  // The sender's part in agreeing on a successor. Each replaces the one before.
  kVoteLog,     // Passes the file in which a host's ranks record their votes.
};

struct Message {
  Topic topic{};
  std::string body;
  Fd attachment{};
};

}  // namespace ddpffi
