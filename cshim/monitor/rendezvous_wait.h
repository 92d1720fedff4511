// A wait for ranks that have no links yet, as warnings and the status page show it.
#pragma once

#include <functional>

#include "monitor/monitor.h"

namespace ddpffi {

class RendezvousWait final : private Monitor::Subject {
 public:
  struct Status {
    // A name that is the same for all ranks that wait together.
    std::string rendezvous;
    Ranks absent;
    // Whom or what it waits for, in words.
    std::string awaited;
    // Whether this rank is the one that warns for all.
    bool reports = true;
  };

  // `rank` and `size` are -1 if not known yet. `effort` is about how long it takes to get a Status.
  RendezvousWait(const char* what, int64_t rank, int64_t size, Clock::duration effort = {})
      : what_(what), rank_(rank), size_(size), effort_(effort) {}
  RendezvousWait(const RendezvousWait&) = delete;
  RendezvousWait& operator=(const RendezvousWait&) = delete;
  ~RendezvousWait() override { end(); }

  // Call this before each sleep. It calls `get_status` seldom, and not at all in a short wait.
  void update(const std::function<Status()>& get_status);
  void end();

 private:
  Json inspect(Clock::time_point now, Monitor::Warnings& warnings) override;

  const char* const what_;
  const int64_t rank_;
  const int64_t size_;
  const Clock::duration effort_;
  const Clock::time_point since_ = Clock::now();
  Clock::time_point next_update_ = since_ + Millis(500) + 10 * effort_;
  WarningSchedule schedule_{warn_after()};
  std::shared_ptr<Monitor> monitor_;
  Status status_;
};

}  // namespace ddpffi
