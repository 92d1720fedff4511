// Decides when one call has waited in vain, and for whom.
#pragma once

#include <functional>

#include "control/mesh.h"

namespace ddpffi {

class Watch {
 public:
  // What the waiter knows.
  enum Need : uint8_t {
    // `missing` is exact, and no peer can finish the call before we do.
    kNeedsMissingOrAny,
    // `missing` is exact, but the others may have finished the call.
    kNeedsMissing,
    // No peer can finish the call before we do, but who holds it up is unknown.
    kNeedsEveryone,
    // `missing` is who would be late, but even they may have finished the call.
    kSuspectsMissing,
    kKnowsNothing,
  };

  // `what` names the call in messages.
  Watch(Mesh& mesh, const char* what, Millis timeout)
      : mesh_(mesh), what_(what), deadline_(timeout) {}

  // Throws if the host interrupts, the group has failed, a departure dooms the wait, or time is up.
  // `missing` gives the ranks still waited for, and none once the wait is over.
  void check(Need need, const std::function<Ranks()>& missing);
  Millis next_sleep() { return deadline_.next_sleep(); }

  Mesh& mesh() const { return mesh_; }
  const char* what() const { return what_; }

 private:
  Mesh& mesh_;
  const char* what_;
  Deadline deadline_;
};

// "all_reduce timed out after 5 s waiting for rank 2"
Error timeout_error(const std::string& what, Millis timeout, const Ranks& late);

}  // namespace ddpffi
