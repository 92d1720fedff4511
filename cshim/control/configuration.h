// Who is in a group, in terms that stay the same when the group shrinks or grows.
#pragma once

#include "base/text.h"

namespace ddpffi {

// A process keeps its id through all changes. The first members' ids are their ranks.
using MemberId = int64_t;

struct Configuration {
  auto fields() { return std::tie(epoch, members, mesh); }
  bool operator==(const Configuration&) const = default;

  // The number of changes that led to it.
  int64_t epoch = 0;
  // By rank.
  std::vector<MemberId> members{};
  // Names the mesh that links them. Growing makes a new one, and the first is 0.
  uint64_t mesh = 0;
};

}  // namespace ddpffi
