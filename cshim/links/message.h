// What ranks tell each other over links. Tensors travel over a Transport instead.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"

namespace ddpffi {

enum class Topic : uint8_t {
  kCall,        // Steps that all ranks take in the same order.
  kStore,       // Keys for Gloo's own set-up.
  kPairStore,   // The same for a Gloo between two ranks, which may be set up at any time.
  kOffer,       // A send has been posted.
  kAccept,      // The receive of a large message has been posted.
  kReceived,    // A message has been dealt with.
  kPiece,       // Part of a large message, in a postbox.
  kEarlyPiece,  // The same, sent before the receive is known to be posted.
  kDelivered,   // A large message has arrived over the network.
  kInquiry,     // What the receiver is doing, and whom it waits for.
  kReport,
  kRollCall,
  kPresent,
  kDeparture,
  kRelayed,    // Holds another message, on its way through the hosts' leaders.
  kSurvivors,  // Whom the sender would leave out of a shrunk group.
  kLeftOut,    // The receiver is among those.
};

struct Message {
  Topic topic{};
  std::string body;
  Fd attachment{};
};

}  // namespace ddpffi
