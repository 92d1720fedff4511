// Entries in torch's flight recorder, for the collectives of one group.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/text.h"
#include "base/waiting.h"

namespace ddpffi {

class FlightLog {
 public:
  // An entry costs more than a small collective, so only a buffer size that the user set counts.
  static bool is_wanted();

  FlightLog(const c10d::Backend& backend, const Ranks& global_ranks);
  FlightLog(const FlightLog&) = delete;
  FlightLog& operator=(const FlightLog&) = delete;
  ~FlightLog();

  // Returns the function that retires the entry.
  std::function<void()> add(const char* name, c10d::OpType type, std::vector<at::Tensor> inputs,
                            std::vector<at::Tensor> outputs, Millis timeout);

 private:
  struct Gate;
  class Entry;
  class Scribe;

  const std::shared_ptr<Gate> gate_;
  std::unique_ptr<Scribe> scribe_;
  const uint64_t generation_;
};

}  // namespace ddpffi
