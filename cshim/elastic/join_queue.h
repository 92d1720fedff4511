// Where processes wait in a store until a running group lets them in.
//
// A newcomer adds a random name and its terms to one list. The group's rank 0 takes the list, calls
// each name, and gives a place to those that answer. One that is passed over queues again.
#pragma once

#include "store/store.h"

namespace ddpffi {

// The group that members and newcomers are to form.
struct Invitation {
  static Invitation unpack(std::string_view bytes);
  std::string pack() const;

  // A prefix of the store. Empty if nobody is invited.
  std::string meeting;
  int64_t size = 0;
  Millis timeout{};
  // The newcomer's.
  int64_t rank = -1;
};

// For rank 0 of a group of `size`. A store that fails has nobody waiting.
Invitation invite_newcomers(const Store& store, const std::string& terms, int64_t size,
                            Millis group_timeout);
// Throws if the group has other terms, or at the deadline.
Invitation await_invitation(const Store& store, const std::string& terms, Deadline& deadline);

}  // namespace ddpffi
