// What threaded_ranks.cpp can run. Each scenario is one rank's part, and throws if it goes wrong.
#pragma once

#include <barrier>
#include <map>

#include "base/error.h"
#include "store/store.h"

namespace ddpffi {

inline constexpr Millis kTestTimeout{120'000};

struct Seat {
  int64_t rank;
  int64_t size;
  std::shared_ptr<Store> store;
  std::barrier<>& everyone;
};

using Scenarios = std::map<std::string_view, std::function<void(const Seat&)>>;
Scenarios engine_scenarios();
Scenarios group_scenarios();
Scenarios training_scenarios();

inline void expect(bool condition, const char* what, size_t count = 0) {
  if (!condition) fail(DDP_ERROR_INTERNAL, "wrong result of ", what, " for ", count, " elements");
}

}  // namespace ddpffi
