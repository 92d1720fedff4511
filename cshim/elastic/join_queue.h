// Where processes wait in a store until a running group lets them in.
//
// A newcomer appends a random name and its terms to one list. The group's rank 0 takes the list,
// writes a "call" key for each name, and writes an Invitation for those that answer. A newcomer
// that gets none queues again.
#pragma once

#include "base/future.h"
#include "control/configuration.h"
#include "store/store.h"

namespace ddpffi {

// The group that members and newcomers are to form.
struct Invitation {
  auto fields() { return std::tie(rendezvous, configuration, member_count, timeout, rank); }

  int64_t size() const { return std::ssize(configuration.members); }

  // The prefix of the store under which the group forms. Empty if nobody is invited.
  std::string rendezvous;
  Configuration configuration;
  // The group's first ranks are the members, and the rest the newcomers.
  int64_t member_count = 0;
  // For forming the group.
  Millis timeout{};
  // The receiver's rank in that group.
  int64_t rank = -1;
};

// Rank 0's view of the list. A helper thread reads it, so that a slow store delays no step.
class JoinQueue {
 public:
  // Whether anybody was waiting a moment ago. It asks the store only if its answer is older than
  // that, and waits for the store only if that was quick the last time.
  bool has_requests(const Store& store);

 private:
  std::optional<Future<bool>> query_;
  Clock::time_point asked_at_;
  bool is_store_quick_ = true;
};

// For rank 0 of a group. If the store fails, nobody is invited.
Invitation invite_newcomers(const Store& store, const std::string& terms,
                            const Configuration& present, Millis group_timeout);
// Throws if the group has other terms, or at the deadline. With `alone`, no other newcomer gets the
// same invitation.
Invitation await_invitation(const Store& store, const std::string& terms, bool alone,
                            Deadline& deadline);

// Tells the newcomers of a failed invitation why they must not come again. An empty reason says
// that they may. A store that fails is ignored.
void post_refusal(const Store& store, const Invitation& invitation, const std::string& reason);
// Returns that reason, or an empty one if none comes in time.
std::string await_refusal(const Store& store, const Invitation& invitation);

}  // namespace ddpffi
