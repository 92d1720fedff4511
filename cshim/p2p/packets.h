// The control packets of sends and receives. Each header's bytes start a packet of its kTopic.
#pragma once

#include "links/message.h"
#include "tensor/dtype.h"

namespace ddpffi {

// Request to send. The tensor's shape follows, and then the data if the message is eager. In a
// refusal, the reason follows instead.
struct RtsHeader {
  static constexpr Topic kTopic = Topic::kRts;
  // Counts the sender's sends from 1. The replies name the send by it.
  int64_t send_id = 0;
  int64_t tag = 0;
  int64_t count = 0;
  // See Request::value_count. -1 for a tensor.
  int64_t value_count = -1;
  Dtype dtype{};
  int16_t dimensions = 0;
  bool is_eager = false;
  bool is_refusal = false;
};

// Clear to send: the receive of a large message has been posted.
struct CtsHeader {
  static constexpr Topic kTopic = Topic::kCts;
  int64_t send_id;
  // 1 if the receiver keeps the pieces that followed the RTS, and 0 if they must be sent again.
  int64_t keeps_early_pieces;
};

// Ends a send. If the receiver has refused the message, the reason follows.
struct AckHeader {
  static constexpr Topic kTopic = Topic::kAck;
  int64_t send_id;
};

}  // namespace ddpffi
