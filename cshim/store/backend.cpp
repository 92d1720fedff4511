#include "store/backend.h"

#include <charconv>

namespace ddpffi {

StoreCall::StoreCall(Millis timeout, const std::atomic<bool>* closed)
    : deadline_(timeout), closed_(closed) {
  deadline_.expired();  // Starts its clock.
}

bool StoreCall::overdue(Clock::time_point asked) {
  const Millis moment = timeout() == Millis(0) ? 2 * kPollInterval : std::chrono::seconds(1);
  return expired() && Clock::now() - asked >= moment;
}

std::function<bool()> StoreCall::gives_up(Millis longest) {
  return [this, longest, asked = Clock::now()] {
    poll_failures();
    return overdue(asked) || Clock::now() - asked > longest;
  };
}

void StoreCall::poll_failures() const {
  poll_interrupt();
  if (closed_ != nullptr && *closed_)
    fail(DDP_ERROR_CLOSED, "the store was closed during the call");
}

void StoreCall::pause(Millis longest) {
  if (!backoff_) backoff_.emplace(Micros(100), longest);
  backoff_->sleep();
  poll_failures();
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t number = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || stop != text.end()) return std::nullopt;
  return number;
}

int64_t counter_plus(std::string_view key, std::string_view value, int64_t amount) {
  const std::optional<int64_t> counter = parse_integer(value);
  if (!counter) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "cannot add to the key ", quote(key), ": it holds ",
         quote(value), ", which is not a 64-bit decimal number");
  }
  int64_t total = 0;
  if (__builtin_add_overflow(*counter, amount, &total)) {
    fail(DDP_ERROR_INVALID_ARGUMENT, "cannot add ", amount, " to the key ", quote(key), ": with ",
         *counter, " in it, the sum overflows 64 bits");
  }
  return total;
}

}  // namespace ddpffi
