#include "mesh/watch.h"

namespace ddpffi {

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
  const Ranks late = exact || need == kSuspectsMissing ? waited_for : mesh_.roll_call();
  if (const GonePeers now = mesh_.health().gone();
      now.any_lost() || (late.empty() && !now.empty())) {
    throw now.blame();
  }
  throw timeout_error(what_, deadline_.timeout(), late);
}

Error timeout_error(const std::string& what, Millis timeout, const Ranks& late) {
  return {DDP_ERROR_TIMEOUT,
          concat(what, " timed out after ", describe(timeout), late.empty() ? "" : " waiting for ",
                 name_ranks(late)),
          late};
}

}  // namespace ddpffi
