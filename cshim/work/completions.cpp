#include "work/completions.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

namespace ddpffi {

int Completions::descriptor() {
  const std::lock_guard lock(mutex_);
  if (!readable_) {
    const std::string action = "open a pipe for ended work";
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) fail_errno(action);
    writable_ = Fd(ends[1], action);
    readable_ = Fd(ends[0], action);
    if (!ended_.empty()) make_readable();
  }
  return readable_.get();
}

void Completions::add(Work& work, DdpWork* handle) {
  // The list's node is made now, since the callback must not throw.
  work.deliver_outcome_to(
      [weak = weak_from_this(), node = std::list{handle}](const Error*) mutable {
        const auto self = weak.lock();
        if (!self) return;
        const std::lock_guard lock(self->mutex_);
        if (self->ended_.empty() && self->writable_) self->make_readable();
        self->ended_.splice(self->ended_.end(), node);
      });
}

DdpWork* Completions::collect() {
  const std::lock_guard lock(mutex_);
  if (ended_.empty()) return nullptr;
  DdpWork* const handle = ended_.front();
  ended_.pop_front();
  if (char byte = 0; ended_.empty() && readable_) {
    // This reads nothing if the event loop has already read the byte.
    std::ignore = read(readable_.get(), &byte, 1);
  }
  return handle;
}

// The pipe is empty whenever the list is, so this cannot fail.
void Completions::make_readable() const { std::ignore = write(writable_.get(), "", 1); }

}  // namespace ddpffi
