// Polls a mesh's links. They normally wake the mesh's thread, through its own epoll. A thread that
// waits for a message can borrow them and poll them itself, which saves two wake-ups. It keeps them
// until it has not polled for a millisecond, so that a series of calls borrows them only once.
#pragma once

#include <sys/epoll.h>

#include <atomic>
#include <mutex>
#include <span>

#include "base/fd.h"

namespace ddpffi {

class LinkPoller {
 public:
  // `outer` reports `links_tag` if a link is ready, and `timer_tag` when on_timer() is due.
  LinkPoller(const Fd& outer, uint64_t links_tag, uint64_t timer_tag);

  // The links are added to this.
  const Fd& epoll() const { return links_; }
  // Fills `events` with the links that are ready, without waiting.
  std::span<epoll_event> poll(std::span<epoll_event> events) const;

  void borrow();
  void give_back();
  void on_timer();
  // If so, on_timer() is due within a millisecond.
  bool is_borrowed() const { return is_borrowed_; }

 private:
  void set_borrowed(bool is_borrowed);

  const Fd& outer_;
  const uint64_t links_tag_;
  const Fd links_;
  const Fd timer_;
  std::mutex mutex_;
  std::atomic<bool> is_borrowed_{false};
  // Whether borrow() was called since the timer last expired.
  std::atomic<bool> is_in_use_{false};
};

}  // namespace ddpffi
