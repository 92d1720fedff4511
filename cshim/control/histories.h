// Where the ranks' last calls first differ.
#pragma once

#include "base/wire.h"
#include "control/logbook.h"

namespace ddpffi {

// A history as another rank gets it.
struct ToldHistory {
  struct Call {
    uint64_t hash;
    // Without its number.
    std::string words;
  };

  ToldHistory() = default;
  explicit ToldHistory(const History& history);
  explicit ToldHistory(Reader& in);
  void pack(Writer& out) const;

  int64_t last() const { return first + std::ssize(calls) - 1; }
  const Call& at(int64_t number) const { return calls[number - first]; }

  int64_t first = 1;
  std::vector<Call> calls;
};

// What to add to a mismatch of the ranks' last calls. `histories` are by rank.
Text explain_mismatched_histories(const std::vector<ToldHistory>& histories);
// What to add to a timeout of rank `waiter`'s last call, which rank `late` has not made.
Text explain_late_history(int64_t waiter, const ToldHistory& ahead, int64_t late,
                          const ToldHistory& behind);

}  // namespace ddpffi
