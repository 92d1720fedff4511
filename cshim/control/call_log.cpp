#include "control/logbook.h"

#include <algorithm>

#include "base/lookout.h"
#include "control/connect.h"
#include "tensor/dtype.h"

namespace ddpffi {

std::string CallRecord::describe(int64_t number) const {
  std::string details;
  const auto add = [&](const std::string& part) {
    details += (details.empty() ? "" : ", ") + part;
  };
  if (dtype != kNone) {
    std::string tensor = dtype_name(static_cast<Dtype>(dtype)) + " [";
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      tensor += (axis > 0 ? ", " : "") + std::to_string(shape[axis]);
    }
    add(tensor + ']');
  }
  if (reduction != nullptr) add(reduction);
  if (root != kNone) add("root " + std::to_string(root));
  return name + (number > 0 ? " #" + std::to_string(number) : "") +
         (details.empty() ? "" : " (" + details + ')');
}

Logbook::Awaited::Awaited(Logbook& logbook, const MessageWait& wait,
                          const std::atomic<bool>& is_moving)
    : logbook_(logbook), wait_(wait), is_moving_(is_moving) {
  const std::lock_guard lock(logbook_.mutex_);
  logbook_.awaited_.push_back(this);
}

Logbook::Awaited::~Awaited() {
  const std::lock_guard lock(logbook_.mutex_);
  std::erase(logbook_.awaited_, this);
  logbook_.waited_ += (Clock::now() - resumed_).count();
}

Logbook::Logbook() { write(0, {kForming}); }

void Logbook::note_wait(const Ranks& missing) {
  if (waiting_since_.load() == Clock::time_point()) note_wait(Clock::now());
  const std::lock_guard lock(mutex_);
  missing_in_call_ = calls();
  missing_ = missing;
}

void Logbook::end_wait() {
  const Clock::time_point since = waiting_since_.exchange({});
  if (calls() > 0 && since != Clock::time_point()) waited_ += (Clock::now() - since).count();
}

void Logbook::abandon_call() {
  state_ = kBetweenCalls;
  end_wait();
}

Clock::duration Logbook::time_waited(Clock::time_point now) const {
  const std::lock_guard lock(mutex_);
  Clock::duration total(waited_);
  const auto add = [&](Clock::time_point since) { total += now - std::min(since, now); };
  const Clock::time_point since = waiting_since_;
  if (calls() > 0 && is_in_call() && since != Clock::time_point()) add(since);
  for (const Awaited* awaited : awaited_) add(awaited->resumed_);
  return total;
}

// A record that is overwritten meanwhile mixes two calls, but each of its fields is valid.
CallRecord Logbook::read(int64_t number) const {
  Words words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = slots_[number % kSlots][i];
  return std::bit_cast<CallRecord>(words);
}

History Logbook::history() const {
  while (true) {
    const int64_t last = calls();
    History history{std::max<int64_t>(1, last - kRemembered + 1), {}};
    history.calls.reserve(kRemembered);
    for (int64_t number = history.first; number <= last; ++number) {
      history.calls.push_back(read(number));
    }
    if (calls() - last < kRemembered) return history;
  }
}

std::optional<Logbook::CallWait> Logbook::call_wait() const {
  const int64_t number = calls();
  const State state = state_;
  const std::lock_guard lock(mutex_);
  CallWait wait{number, read(number), waiting_since_,
                number == missing_in_call_ ? missing_ : Ranks(),
                state == kInForeground || blocked_threads > 0};
  if (state == kBetweenCalls || wait.since == Clock::time_point() || calls() != number) return {};
  return wait;
}

std::optional<MessageWait> Logbook::message_wait() const {
  const std::lock_guard lock(mutex_);
  if (awaited_.empty()) return {};
  const Awaited& oldest =
      *std::ranges::min(awaited_, {}, [](const Awaited* one) { return one->wait_.since; });
  MessageWait wait = oldest.wait_;
  wait.is_moving = oldest.is_moving_;
  return wait;
}

Json Logbook::stats() const {
  const History past = history();
  std::vector<Json> entries;
  for (int64_t number = past.first; number <= past.last(); ++number) {
    const CallRecord& call = past.at(number);
    entries.push_back(Json::object({{"number", number},
                                    {"name", call.name},
                                    {"bytes", call.bytes},
                                    {"description", call.describe(number)}}));
  }
  return Json::object({{"calls", past.last()},
                       {"messages", messages()},
                       {"bytes", bytes()},
                       {"seconds_waited", in_seconds(time_waited(Clock::now()))},
                       {"history", entries}});
}

}  // namespace ddpffi
