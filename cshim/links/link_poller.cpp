#include "links/link_poller.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include "base/error.h"

namespace ddpffi {

LinkPoller::LinkPoller(const Fd& outer, uint64_t links_tag, uint64_t timer_tag)
    : outer_(outer),
      links_tag_(links_tag),
      links_(epoll_create1(EPOLL_CLOEXEC), "poll the links"),
      timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "poll the links") {
  for (const auto& [inner, tag] : {std::pair(&links_, links_tag), {&timer_, timer_tag}}) {
    epoll_event event{EPOLLIN, {.u64 = tag}};
    if (epoll_ctl(outer.get(), EPOLL_CTL_ADD, inner->get(), &event) != 0) {
      fail_errno("poll the links");
    }
  }
}

std::span<epoll_event> LinkPoller::poll(std::span<epoll_event> events) const {
  const int count = epoll_wait(links_.get(), events.data(), static_cast<int>(events.size()), 0);
  return events.first(std::max(count, 0));
}

void LinkPoller::borrow() {
  is_in_use_.store(true, std::memory_order_relaxed);
  if (!is_borrowed_) set_borrowed(true);
}

void LinkPoller::give_back() {
  if (is_borrowed_) set_borrowed(false);
}

void LinkPoller::on_timer() {
  uint64_t expirations = 0;
  if (read(timer_.get(), &expirations, sizeof expirations) > 0 && !is_in_use_.exchange(false)) {
    give_back();
  }
}

// Neither call allocates, so neither can fail.
void LinkPoller::set_borrowed(bool is_borrowed) {
  const std::lock_guard lock(mutex_);
  if (is_borrowed_.exchange(is_borrowed) == is_borrowed) return;
  epoll_event event{is_borrowed ? 0 : uint32_t{EPOLLIN}, {.u64 = links_tag_}};
  epoll_ctl(outer_.get(), EPOLL_CTL_MOD, links_.get(), &event);
  const timespec period{0, is_borrowed ? 1'000'000 : 0};
  const itimerspec setting{period, period};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

}  // namespace ddpffi
