// Replaces a group with one that has fewer or more ranks.
#pragma once

#include "group/group.h"
#include "store/store.h"

namespace ddpffi {

// The default for a shrink. It is longer than a call's timeout, because a rank that waits for a
// stuck peer starts to shrink only once its own call has timed out.
inline Millis default_timeout(const GroupOptions& options) {
  return options.timeout + std::chrono::seconds(2);
}

// How long the library waits for a rank that may be doing long work, and whose process answers.
inline Millis default_patience(const GroupOptions& options) {
  return std::max(options.timeout, kDefaultTimeout);
}

// Whether a call that failed with `error` may have done so because a rank was lost.
inline bool is_loss(const Error& error) {
  return error.code() == DDP_ERROR_PEER_LOST || error.code() == DDP_ERROR_TIMEOUT ||
         error.code() == DDP_ERROR_ABORTED;
}

// Runs on every rank of a group with newcomers, before they are admitted. Its first `member_count`
// ranks are the members. It must make no collective call, and must not wait long for a newcomer.
using PrepareNewcomers = std::function<void(Group& grown, int64_t member_count)>;

// See PG_NewShrunk, PG_NewGrown, which may return null, and PG_NewJoined.
std::shared_ptr<Group> shrink_group(Group& parent, Millis timeout);
std::shared_ptr<Group> grow_group(Group& parent, const Store& store);
std::shared_ptr<Group> join_group(const Store& store, const GroupOptions& options,
                                  const PrepareNewcomers& prepare = nullptr);

// The two halves of grow_group, for a caller that has a collective of its own to pass the answer
// on. Rank 0 calls the first, which is quick. If that was true, every rank calls the second.
bool has_newcomers(Group& group, const Store& store);
std::shared_ptr<Group> admit_newcomers(Group& parent, const Store& store,
                                       const PrepareNewcomers& prepare = nullptr);

}  // namespace ddpffi
