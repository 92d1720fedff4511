// Finding out when Gloo has stopped using a collective's memory, although it will not say so.
#pragma once

#include <atomic>

namespace ddpffi {

// Gloo forgets a message that was half sent or half received when its connection closed, and the
// thread that waits for that message sleeps for ever. Call this once all connections are closed. It
// returns when `done` is set, or when that thread can be doing nothing but sleeping.
void wait_until_done_or_stranded(const std::atomic<bool>& done);

}  // namespace ddpffi
