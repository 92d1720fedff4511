// How the diagnostics follow a group without control/ knowing them.
#pragma once

#include "base/error.h"
#include "links/message.h"

namespace ddpffi {

enum class WaitKind : uint8_t { kCollective, kMessage };

// Hears what happens in one group. It never decides whether a call fails.
class GroupObserver {
 public:
  virtual ~GroupObserver() = default;

  // A kStallQuery or kStallReply has arrived. Runs on the mesh's thread.
  virtual void on_message(int64_t /*peer*/, const Message& /*message*/) {}
  // The group has failed. Runs once, before the peers are told.
  virtual void on_failure(const Error& /*cause*/) {}
  // The group is closing. May run more than once, and messages may still arrive afterwards.
  virtual void on_stop() {}
  // Returns what to add to "timed out waiting for <late>", for this rank's current wait.
  virtual Text explain_timeout(WaitKind /*kind*/, const Ranks& /*late*/) { return {}; }
};

using GroupObservers = std::vector<std::unique_ptr<GroupObserver>>;

}  // namespace ddpffi
