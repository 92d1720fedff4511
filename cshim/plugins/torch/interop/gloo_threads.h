// Finds out when Gloo has stopped using a failed collective's memory, which Gloo does not report.
#pragma once

#include "base/future.h"

namespace ddpffi {

// Gloo forgets a message that was half sent or half received when its connection closed, and the
// thread that waits for that message sleeps for ever. Call this once all connections are closed. It
// returns when `done` is ready, or when all of Gloo's worker threads are asleep.
void wait_until_done_or_stranded(const Future<>& done);

}  // namespace ddpffi
