// Where processes wait in a store until a running group lets them in.
//
// A newcomer appends a random name and its terms to one list. The group's rank 0 takes the list,
// writes a "call" key for each name, and writes an Invitation for those that answer. A newcomer
// that gets none queues again.
#pragma once

#include "store/store.h"

namespace ddpffi {

// The group that members and newcomers are to form.
struct Invitation {
  auto fields() { return std::tie(rendezvous, size, timeout, rank); }

  // The prefix of the store under which the group forms. Empty if nobody is invited.
  std::string rendezvous;
  int64_t size = 0;
  Millis timeout{};
  // The receiver's rank in that group.
  int64_t rank = -1;
};

// For rank 0 of a group of `size`. If the store fails, nobody is invited.
Invitation invite_newcomers(const Store& store, const std::string& terms, int64_t size,
                            Millis group_timeout);
// Throws if the group has other terms, or at the deadline.
Invitation await_invitation(const Store& store, const std::string& terms, Deadline& deadline);

}  // namespace ddpffi
