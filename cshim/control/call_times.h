// When a call passed each of its stages, and the sums of those stages for each kind of call.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "monitor/ticks.h"

namespace ddpffi {

// A call is queued from `called` to `started`, and waits for its peers from `missed` to `arrived`.
// For the rest of the time up to `ended` it moves data. A stage that it has not reached, or that it
// has skipped, is 0.
struct CallTimes {
  // Returns these with no stage left out, and all in order. `end` stands in for a missing `ended`.
  CallTimes completed(Ticks end) const {
    CallTimes all{called != 0 ? std::min(called, started) : started, started, started, started,
                  std::max(ended != 0 ? ended : end, started)};
    if (missed != 0) {
      all.missed = std::clamp(missed, started, all.ended);
      all.arrived = std::clamp(arrived != 0 ? arrived : all.ended, all.missed, all.ended);
    }
    return all;
  }
  // These three are for completed times.
  Ticks queued() const { return started - called; }
  Ticks waiting() const { return arrived - missed; }
  Ticks moving() const { return ended - started - waiting(); }

  Ticks called = 0;
  Ticks started = 0;
  Ticks missed = 0;
  Ticks arrived = 0;
  Ticks ended = 0;
};

// One thread at a time may add to it, and any thread may read it meanwhile.
class CallTotals {
 public:
  struct Kind {
    // Null while the entry is unused. Two entries may have equal names.
    std::atomic<const char*> name{nullptr};
    std::atomic<int64_t> calls{0};
    std::atomic<int64_t> bytes{0};
    std::atomic<Ticks> queued{0};
    std::atomic<Ticks> waiting{0};
    std::atomic<Ticks> moving{0};
  };

  // `name` must last as long as the process, and `times` must be completed.
  void add(const char* name, int64_t bytes, const CallTimes& times) {
    const auto increase = [](std::atomic<int64_t>& sum, int64_t amount) {
      sum.store(sum.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
    };
    Kind& kind = find(name);
    increase(kind.calls, 1);
    increase(kind.bytes, bytes);
    increase(kind.queued, times.queued());
    increase(kind.waiting, times.waiting());
    increase(kind.moving, times.moving());
  }
  const auto& kinds() const { return kinds_; }

 private:
  Kind& find(const char* name) {
    for (Kind& kind : kinds_) {
      const char* known = kind.name.load(std::memory_order_relaxed);
      if (known == name) return kind;
      if (known != nullptr) continue;
      kind.name = &kind == &kinds_.back() ? "other" : name;
      return kind;
    }
    return kinds_.back();
  }

  // More than the library has names for calls.
  std::array<Kind, 96> kinds_;
};

}  // namespace ddpffi
