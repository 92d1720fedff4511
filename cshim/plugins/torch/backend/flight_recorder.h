// Entries in torch's flight recorder, for the collectives of one group.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/text.h"
#include "base/waiting.h"

namespace ddpffi {

class FlightRecorderLog {
 public:
  // True only if the user set a buffer size, since an entry costs more than a small collective.
  static bool is_wanted();

  FlightRecorderLog(const c10d::Backend& backend, const Ranks& global_ranks);
  ~FlightRecorderLog();

  // Returns the function that retires the entry.
  std::function<void()> add(const char* name, c10d::OpType type, std::vector<at::Tensor> inputs,
                            std::vector<at::Tensor> outputs, Millis timeout);

 private:
  struct Gate;
  class Entry;
  class RecordingGroup;

  const std::shared_ptr<Gate> gate_;
  std::unique_ptr<RecordingGroup> group_;
  const uint64_t generation_;
};

}  // namespace ddpffi
