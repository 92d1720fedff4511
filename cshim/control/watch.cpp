#include "control/watch.h"

#include <algorithm>

namespace ddpffi {
namespace {

// A missing rank that is alive and in this very call is itself waiting, for one that is `behind`.
Ranks holding_up(const Ranks& missing, const Ranks& behind) {
  Ranks both = missing;
  std::erase_if(both, [&](int64_t rank) { return std::ranges::count(behind, rank) == 0; });
  if (!both.empty()) return both;
  return behind.empty() ? missing : behind;
}

}  // namespace

void Watch::check(Need need, const std::function<Ranks()>& missing) {
  poll_interrupt();
  mesh_.health().throw_if_failed();
  // In this order: whatever a peer did before it went must count as done.
  const GonePeers gone = mesh_.health().gone();
  const Ranks waited_for = missing();
  if (waited_for.empty()) return;

  const bool any_departure_dooms = need == kNeedsMissingOrAny || need == kNeedsEveryone;
  const bool exact = need == kNeedsMissingOrAny || need == kNeedsMissing;
  if (!gone.empty() && (any_departure_dooms || gone.doom(exact ? waited_for : Ranks()))) {
    throw gone.blame();
  }
  if (!deadline_.expired()) return;
  Ranks late = need == kSuspectsMissing ? waited_for : mesh_.roll_call();
  if (exact) late = holding_up(waited_for, late);
  if (const GonePeers now = mesh_.health().gone();
      now.any_lost() || (late.empty() && !now.empty())) {
    throw now.blame();
  }
  throw timeout_error(what_, deadline_.timeout(), late);
}

Error timeout_error(const std::string& what, Millis timeout, const Ranks& late) {
  return {DDP_ERROR_TIMEOUT,
          concat(what, " timed out after ", describe(timeout), late.empty() ? "" : " waiting for ",
                 name_ranks(late).str()),
          late};
}

}  // namespace ddpffi
