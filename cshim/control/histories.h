// Where the ranks' last calls first differ.
#pragma once

#include "control/call_log.h"

namespace ddpffi {

// What to add to a mismatch of the ranks' last calls. `histories` are by rank.
Text explain_mismatched_histories(const std::vector<History>& histories);
// What to add to a timeout of rank `waiter`'s last call, which rank `late` has not made.
Text explain_late_history(int64_t waiter, const History& ahead, int64_t late,
                          const History& behind);

}  // namespace ddpffi
