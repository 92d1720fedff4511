#include "monitor/rendezvous_wait.h"

#include "base/warning.h"

namespace ddpffi {

void RendezvousWait::update(const std::function<Status()>& get_status) {
  const Clock::time_point now = Clock::now();
  const bool is_due = now - since_ >= schedule_.next();
  if (!is_due && now < next_update_) return;
  next_update_ = now + std::chrono::seconds(1) + 10 * effort_;
  const Status status = get_status();
  if (monitor_) {
    const auto lock = monitor_->lock();
    status_ = status;
  } else {
    status_ = status;
    monitor_ = Monitor::add(*this);
  }
  if (!is_due) return;
  const Millis mark = schedule_.advance(now - since_);
  if (!status.reports) return;
  warn(DDP_WARNING_LONG_WAIT,
       concat(rank_ < 0 ? "this process" : name_rank(rank_).str(), " has waited ", describe(mark),
              " in ", what_, " for ", status.awaited));
}

void RendezvousWait::end() {
  if (monitor_) std::exchange(monitor_, nullptr)->remove(*this);
}

Json RendezvousWait::inspect(Clock::time_point /*now*/, Monitor::Warnings& /*warnings*/) {
  const Json wait = Json::object({{"call", what_},
                                  {"since", in_seconds(since_.time_since_epoch())},
                                  {"blocks", true},
                                  {"waits_for", status_.absent},
                                  {"ends_at", status_.absent},
                                  {"deadlock", Ranks()},
                                  {"awaited", status_.awaited}});
  return Json::object({{"job", concat("meeting ", size_, ' ', status_.rendezvous)},
                       {"rank", rank_},
                       {"size", size_},
                       {"wait", wait}});
}

}  // namespace ddpffi
