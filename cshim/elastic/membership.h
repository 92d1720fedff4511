// Groups that follow another with fewer or more ranks.
#pragma once

#include "group/group.h"
#include "store/store.h"

namespace ddpffi {

// Outlasts a call, since a rank that waits for a stuck one may shrink only once its own times out.
inline Millis default_patience(const Group& parent) {
  return parent.options().timeout + std::chrono::seconds(2);
}

// See PG_NewShrunk, PG_NewGrown, which may return null, and PG_NewJoined.
std::shared_ptr<Group> shrink_group(Group& parent, Millis patience);
std::shared_ptr<Group> grow_group(Group& parent, const Store& store);
std::shared_ptr<Group> join_group(const Store& store, const GroupOptions& options);

}  // namespace ddpffi
