// How a group ends, and what becomes of its pending work.
#include "group/group.h"
#include "group/open_groups.h"

namespace ddpffi {

std::optional<Error> Group::finish_work(Closing how, bool for_all_users) {
  // For what may never end: unmatched receives, refusals, and other threads' blocking calls.
  constexpr Millis kGrace{1000};
  const auto has_work_to_finish = [&] {
    const bool has_c10d_jobs = !c10d_jobs_.idle() && !c10d_jobs_.is_running_here();
    return pending_collectives_ > 0 || has_c10d_jobs ||
           mailbox_->unfinished(for_all_users).has_transfers;
  };
  const auto is_busy = [&] {
    return has_work_to_finish() || mailbox_->unfinished(for_all_users).has_unmatched_receives ||
           (for_all_users && !turns_.idle());
  };
  worker_.hurry();
  c10d_jobs_.hurry();
  mailbox_->hurry();
  std::optional<Error> interrupt;
  try {
    Deadline grace(kGrace);
    // A call's own timeout should come first, since it names the late ranks.
    Deadline timeout(how == Closing::kClean ? options_.timeout + 2 * kGrace : kGrace);
    for (Millis pause(1);
         is_busy() && !team_.health().failure() && !turns_.held_by_this_thread();) {
      const bool is_overdue = timeout.expired();
      if (grace.expired()) {
        if (is_overdue || !has_work_to_finish()) break;
        pause = Millis(10);
        // Otherwise two ranks that close with a send to each other would both wait out the timeout.
        if (for_all_users) {
          mailbox_->refuse_unreceived(
              concat("rank ", rank(), " closed the group without receiving this message"));
        }
      }
      poll_interrupt();
      std::this_thread::sleep_for(pause);
    }
  } catch (...) {
    interrupt = current_error();
  }

  const auto aborted = [&](const std::string& state) {
    return Error(DDP_ERROR_ABORTED, {name_rank(rank()), " closed the group ", state}, {rank()});
  };
  if (!team_.health().failure()) {
    mailbox_->cancel_receives(for_all_users, aborted("before a message came for its recv"));
  }
  if (is_busy()) {
    std::unique_lock lock(mutex_);
    const std::string refusal = unheard_refusal_;
    lock.unlock();
    fail(aborted(refusal.empty() ? "with a call pending" : "after it called " + refusal));
    // Their memory is the caller's again only once they have ended.
    for (Deadline limit(2 * kGrace);
         has_work_to_finish() && !turns_.held_by_this_thread() && !limit.expired();) {
      std::this_thread::sleep_for(Millis(1));
    }
    mailbox_->on_tick();
  }
  return interrupt;
}

void Group::remove_user() {
  if (--users_ > 0) return;
  close();
  report_at_exit(unreported_->take_all());
}

std::optional<Error> Group::disown(Closing how) {
  disowned_ = true;
  std::optional<Error> interrupt = users_ > 1 ? finish_work(how, false) : std::nullopt;
  if (--users_ == 0) interrupt = close(how);
  const std::optional<Error> lost = unreported_->take_all();
  return interrupt ? interrupt : lost;
}

std::optional<Error> Group::close(Closing how) {
  if (closed_.exchange(true)) return std::nullopt;
  std::optional<Error> interrupt = finish_work(how);
  roster_.leave();
  worker_.stop();
  Deadline patience(Millis(2000));
  // A call on another thread must be out of Gloo before the process may exit.
  while (turns_.held() && !turns_.held_by_this_thread() && !patience.expired()) {
    std::this_thread::sleep_for(Millis(1));
  }
  mailbox_->stop();
  gpu_.close();
  roster_.stop();
  // A callback may be waiting for this very thread, as Node's do.
  notifier_->stop_unless_stuck(Millis(1000));
  return interrupt;
}

}  // namespace ddpffi
