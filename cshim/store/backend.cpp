#include "store/backend.h"

#include <charconv>

#include "store/wire.h"

namespace ddpffi {

StoreCall::StoreCall(Millis timeout, const std::atomic<bool>* closed)
    : deadline_(timeout), closed_(closed) {
  deadline_.expired();  // Starts its clock.
}

bool StoreCall::overdue(RunningTime asked) {
  const Millis moment = timeout() == Millis(0) ? 2 * kPollInterval : std::chrono::seconds(1);
  return expired() && running_time() - asked >= moment;
}

std::function<bool()> StoreCall::gives_up(Millis longest) {
  return [this, longest, asked = running_time()] {
    poll_failures();
    return overdue(asked) || running_time() - asked > longest;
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

// A compare_set that fails reads in one query, on any server, and does not wait for the key.
std::string StoreBackend::note(std::string_view key, StoreCall& call) {
  const std::string missing = "?";
  const std::string found = compare_set_note(std::string(key), missing, missing, call);
  return found == missing ? "" : found;
}

std::string StoreBackend::explain_timeout(StoreCall& call) {
  const std::string refusal = note(wire::kRefusalNote, call);
  return refusal.empty() ? "" : ". The store has refused " + refusal;
}

void StoreBackend::prepare_stock_add(const std::string& key, int64_t amount, StoreCall& call) {
  const std::optional<Values> values = try_get({key}, call);
  if (!values) return;
  counter_plus(key, values->front(), amount);
  // Of c10d's stores, only the file store takes an empty value for 0.
  if (values->front().empty()) compare_set(key, "", "0", call);
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t number = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || stop != text.end()) return std::nullopt;
  return number;
}

int64_t counter_plus(std::string_view key, std::string_view value, int64_t amount) {
  std::string_view number = value.empty() ? "0" : trimmed(value);
  if (number.starts_with('+') && !number.starts_with("+-")) number.remove_prefix(1);
  const std::optional<int64_t> counter = parse_integer(number);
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
