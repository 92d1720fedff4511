#include "base/meeting_wait.h"

#include "base/warning.h"

namespace ddpffi {

void MeetingWait::go_on(const std::function<Sighting()>& look_around) {
  const Clock::time_point now = Clock::now();
  const bool is_due = now - since_ >= alarm_.next();
  if (!is_due && now < next_look_) return;
  next_look_ = now + std::chrono::seconds(1) + 10 * effort_;
  const Sighting seen = look_around();
  if (lookout_) {
    const auto lock = lookout_->lock();
    seen_ = seen;
  } else {
    seen_ = seen;
    lookout_ = Lookout::add(*this);
  }
  if (!is_due) return;
  const Millis mark = alarm_.ring(now - since_);
  if (!seen.speaks) return;
  warn(DDP_WARNING_LONG_WAIT,
       concat(rank_ < 0 ? "this process" : name_rank(rank_).str(), " has waited ", describe(mark),
              " in ", what_, " for ", seen.awaited));
}

void MeetingWait::end() {
  if (lookout_) std::exchange(lookout_, nullptr)->remove(*this);
}

Json MeetingWait::look(Clock::time_point /*now*/, Lookout::Warnings& /*warnings*/) {
  const Json wait = Json::object({{"call", what_},
                                  {"since", in_seconds(since_.time_since_epoch())},
                                  {"blocks", true},
                                  {"waits_for", seen_.absent},
                                  {"ends_at", seen_.absent},
                                  {"deadlock", Ranks()},
                                  {"awaited", seen_.awaited}});
  return Json::object({{"job", concat("meeting ", size_, ' ', seen_.meeting)},
                       {"rank", rank_},
                       {"size", size_},
                       {"wait", wait}});
}

}  // namespace ddpffi
