// Decides whether an acknowledgement waits for the next message on its link, so that one packet
// carries both. As in TCP, it waits only while the program has been answering each message at once.
#pragma once

#include <algorithm>
#include <optional>

#include "base/waiting.h"

namespace ddpffi {

class AckDelay {
 public:
  // Returns whether this acknowledgement may wait.
  bool note_ack() {
    note_no_answer();
    acknowledged_at_ = Clock::now();
    return answers_ >= needed_;
  }

  void note_other_message() {
    if (!acknowledged_at_ || Clock::now() - *acknowledged_at_ > kQuickAnswer) {
      return note_no_answer();
    }
    acknowledged_at_.reset();
    if (answers_ < needed_) {
      ++answers_;
    } else {
      needed_ = std::max(needed_ - 1, kFewestNeeded);
    }
  }

 private:
  // A wait in vain has held the sender up, so the next one needs twice the evidence. Each
  // wait that pays off lowers that again.
  void note_no_answer() {
    if (!std::exchange(acknowledged_at_, std::nullopt)) return;
    if (std::exchange(answers_, 0) >= needed_) needed_ = std::min(2 * needed_, kMostNeeded);
  }

  static constexpr std::chrono::microseconds kQuickAnswer{50};
  static constexpr int kFewestNeeded = 8;
  static constexpr int kMostNeeded = 256;

  std::optional<Clock::time_point> acknowledged_at_;
  // The quick answers in a row, and how many of them allow a wait.
  int answers_ = 0;
  int needed_ = kFewestNeeded;
};

}  // namespace ddpffi
