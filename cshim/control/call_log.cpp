#include "control/call_log.h"

#include <algorithm>

#include "monitor/monitor.h"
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

CallLog::Awaited::Awaited(CallLog& call_log, const MessageWait& wait,
                          const std::atomic<bool>& is_moving)
    : call_log_(call_log), wait_(wait), is_moving_(is_moving) {
  const std::lock_guard lock(call_log_.mutex_);
  call_log_.awaited_.push_back(this);
}

CallLog::Awaited::~Awaited() {
  const std::lock_guard lock(call_log_.mutex_);
  std::erase(call_log_.awaited_, this);
  call_log_.waited_ += (Clock::now() - resumed_).count();
}

CallLog::CallLog() { write(0, {kForming}); }

void CallLog::note_wait(const Ranks& missing) {
  if (waiting_since_.load() == Clock::time_point()) note_wait(Clock::now());
  const std::lock_guard lock(mutex_);
  missing_in_call_ = calls();
  missing_ = missing;
}

void CallLog::end_wait() {
  const Clock::time_point since = waiting_since_.exchange({});
  if (calls() > 0 && since != Clock::time_point()) waited_ += (Clock::now() - since).count();
}

void CallLog::abandon_call() {
  state_ = kBetweenCalls;
  end_wait();
}

Clock::duration CallLog::time_waited(Clock::time_point now) const {
  const std::lock_guard lock(mutex_);
  Clock::duration total(waited_);
  const auto add = [&](Clock::time_point since) { total += now - std::min(since, now); };
  const Clock::time_point since = waiting_since_;
  if (calls() > 0 && is_in_call() && since != Clock::time_point()) add(since);
  for (const Awaited* awaited : awaited_) add(awaited->resumed_);
  return total;
}

// A record that is overwritten meanwhile mixes two calls, but each of its fields is valid.
CallRecord CallLog::read(int64_t number) const {
  Words words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = slots_[number % kSlots][i];
  return std::bit_cast<CallRecord>(words);
}

std::map<int64_t, CallRecord> CallLog::recent_calls() const {
  while (true) {
    const int64_t last = calls();
    std::map<int64_t, CallRecord> recent;
    for (int64_t number = std::max<int64_t>(1, last - kRemembered + 1); number <= last; ++number) {
      recent.emplace(number, read(number));
    }
    if (calls() - last < kRemembered) return recent;
  }
}

History CallLog::history() const {
  const auto recent = recent_calls();
  History history{recent.empty() ? 1 : recent.begin()->first, {}};
  for (const auto& [number, call] : recent) history.calls.push_back({call.hash, call.describe()});
  return history;
}

std::optional<CallLog::CallWait> CallLog::call_wait() const {
  const int64_t number = calls();
  const State state = state_;
  const std::lock_guard lock(mutex_);
  CallWait wait{number, read(number), waiting_since_,
                number == missing_in_call_ ? missing_ : Ranks(),
                state == kInForeground || blocked_threads > 0};
  if (state == kBetweenCalls || wait.since == Clock::time_point() || calls() != number) return {};
  return wait;
}

std::optional<MessageWait> CallLog::message_wait() const {
  const std::lock_guard lock(mutex_);
  if (awaited_.empty()) return {};
  const Awaited& oldest =
      *std::ranges::min(awaited_, {}, [](const Awaited* one) { return one->wait_.since; });
  MessageWait wait = oldest.wait_;
  wait.is_moving = oldest.is_moving_;
  return wait;
}

Json CallLog::stats() const {
  const auto recent = recent_calls();
  std::vector<Json> entries;
  entries.reserve(recent.size());
  for (const auto& [number, call] : recent) {
    entries.push_back(Json::object({{"number", number},
                                    {"name", call.name},
                                    {"bytes", call.bytes},
                                    {"description", call.describe(number)}}));
  }
  return Json::object({{"calls", recent.empty() ? 0 : recent.rbegin()->first},
                       {"messages", messages()},
                       {"bytes", bytes()},
                       {"seconds_waited", in_seconds(time_waited(Clock::now()))},
                       {"history", entries}});
}

}  // namespace ddpffi
