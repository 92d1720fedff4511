// Replaces a group with one that has fewer or more ranks.
#pragma once

#include "group/group.h"
#include "store/store.h"

namespace ddpffi {

// The default for a shrink. It is longer than a call's timeout, because a rank that waits for a
// stuck peer starts to shrink only once its own call has timed out.
inline Millis default_timeout(const Group& parent) {
  return parent.options().timeout + std::chrono::seconds(2);
}

// See PG_NewShrunk, PG_NewGrown, which may return null, and PG_NewJoined.
std::shared_ptr<Group> shrink_group(Group& parent, Millis timeout);
std::shared_ptr<Group> grow_group(Group& parent, const Store& store);
std::shared_ptr<Group> join_group(const Store& store, const GroupOptions& options);

}  // namespace ddpffi
