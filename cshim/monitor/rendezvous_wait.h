// A wait for ranks that have no links yet, as warnings and the status page show it.
#pragma once

#include <functional>

#include "base/lookout.h"

namespace ddpffi {

class MeetingWait final : private Lookout::Subject {
 public:
  struct Sighting {
    // The same for all who wait together.
    std::string meeting;
    Ranks absent;
    // Whom or what it waits for, in words.
    std::string awaited;
    // Whether this rank is the one that speaks for all.
    bool speaks = true;
  };

  // A rank and size of -1 are not known yet. Looking around takes about `effort`.
  MeetingWait(const char* what, int64_t rank, int64_t size, Clock::duration effort = {})
      : what_(what), rank_(rank), size_(size), effort_(effort) {}
  MeetingWait(const MeetingWait&) = delete;
  MeetingWait& operator=(const MeetingWait&) = delete;
  ~MeetingWait() override { end(); }

  // Before each sleep. Asks `look_around` seldom, and not at all in a short wait.
  void go_on(const std::function<Sighting()>& look_around);
  void end();

 private:
  Json look(Clock::time_point now, Lookout::Warnings& warnings) override;

  const char* const what_;
  const int64_t rank_;
  const int64_t size_;
  const Clock::duration effort_;
  const Clock::time_point since_ = Clock::now();
  Clock::time_point next_look_ = since_ + Millis(500) + 10 * effort_;
  Alarm alarm_{warn_after()};
  std::shared_ptr<Lookout> lookout_;
  Sighting seen_;
};

}  // namespace ddpffi
