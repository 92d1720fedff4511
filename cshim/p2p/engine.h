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
#pragma once

#include "p2p/interface.h"

namespace ddpffi {

// `notifier` releases the tensors of messages that end on the library's threads.
std::unique_ptr<P2p> make_p2p_engine(Transport& transport, std::shared_ptr<Executor> notifier);

}  // namespace ddpffi
