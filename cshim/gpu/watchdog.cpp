#include "gpu/watchdog.h"

#include "control/wait_context.h"

namespace ddpffi {

std::shared_ptr<void> Watchdog::watch(const char* what, Millis timeout, GiveUp give_up) {
  auto watch = std::make_shared<Watch>(Watch{what, timeout, std::move(give_up)});
  const std::lock_guard lock(mutex_);
  watches_.remove_if([](const auto& each) { return each.expired(); });
  watches_.push_back(watch);
  return watch;
}

std::vector<std::shared_ptr<Watchdog::Watch>> Watchdog::all() {
  std::vector<std::shared_ptr<Watch>> live;
  const std::lock_guard lock(mutex_);
  for (const auto& each : watches_) {
    if (auto watch = each.lock()) live.push_back(std::move(watch));
  }
  return live;
}

void Watchdog::on_tick() {
  for (const auto& watch : all()) {
    if (const auto failure = team_.health().failure()) {
      if (watch->give_up && watch->after_failure.expired()) watch->give_up(*failure);
    } else if (watch->overdue.expired()) {
      team_.peer_table().fail(
          timeout_error(watch->what, watch->timeout, {},
                        "; a CUDA call on this rank has not returned, which usually means that a "
                        "kernel on its GPU is waiting for a peer")
              .during(watch->what));
    }
  }
}

void Watchdog::close() {
  for (const auto& watch : all()) {
    if (watch->give_up) watch->give_up({DDP_ERROR_CLOSED, "the group was closed"});
  }
}

}  // namespace ddpffi
