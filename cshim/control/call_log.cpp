#include "control/call_log.h"

#include <algorithm>

#include "monitor/monitor.h"
#include "monitor/thread_wait.h"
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

CallLog::CallLog() { slot_of(0).write({kForming}); }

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

void CallLog::end_message(const LoggedMessage& message) {
  const std::lock_guard lock(mutex_);
  message_totals_.add(message.name, message.bytes, message.times);
  if (ended_message_count_ < kKept) {
    ended_messages_.push_back(message);
  } else {
    ended_messages_[ended_message_count_ % kKept] = message;
  }
  ++ended_message_count_;
}

void CallLog::abandon_call() {
  Ticks not_ended = 0;
  slot_of(calls()).ended.compare_exchange_strong(not_ended, read_ticks());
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

std::vector<CallLog::LoggedCall> CallLog::recent_calls(int64_t count) const {
  std::vector<LoggedCall> recent;
  recent.reserve(count);
  while (true) {
    const int64_t last = calls();
    // The newest first, since the writer reaches the oldest soonest.
    for (int64_t number = last; number > std::max<int64_t>(0, last - count); --number) {
      const LoggedCall logged{number, slot_of(number).read(), slot_of(number).times()};
      if (calls() + 1 - number >= kKept) break;
      recent.push_back(logged);
    }
    if (std::ssize(recent) >= std::min({last, count, kRemembered})) break;
    recent.clear();
  }
  std::ranges::reverse(recent);
  return recent;
}

History CallLog::history() const {
  const auto recent = recent_calls(kRemembered);
  History history{recent.empty() ? 1 : recent[0].number, {}};
  for (const LoggedCall& one : recent)
    history.calls.push_back({one.call.hash, one.call.describe()});
  return history;
}

std::optional<CallLog::CallWait> CallLog::call_wait() const {
  const int64_t number = calls();
  const State state = state_;
  const bool blocks = state == kInForeground || ThreadWait::runtime_awaits_collective();
  const std::lock_guard lock(mutex_);
  CallWait wait{number, slot_of(number).read(), waiting_since_,
                number == missing_in_call_ ? missing_ : Ranks(), blocks};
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
  const auto recent = recent_calls(kRemembered);
  std::vector<Json> entries;
  entries.reserve(recent.size());
  for (const auto& [number, call, times] : recent) {
    entries.push_back(Json::object({{"number", number},
                                    {"name", call.name},
                                    {"bytes", call.bytes},
                                    {"description", call.describe(number)}}));
  }
  return Json::object({{"calls", recent.empty() ? 0 : recent.back().number},
                       {"messages", messages()},
                       {"bytes", bytes()},
                       {"seconds_waited", in_seconds(time_waited(Clock::now()))},
                       {"kinds", describe_kinds()},
                       {"history", entries}});
}

Json CallLog::describe_kinds() const {
  struct Sums {
    int64_t calls = 0;
    int64_t bytes = 0;
    Ticks queued = 0;
    Ticks waiting = 0;
    Ticks moving = 0;
  };
  std::map<std::string, Sums> by_name;
  for (const CallTotals* totals : {&totals_, &message_totals_}) {
    for (const CallTotals::Kind& kind : totals->kinds()) {
      if (kind.name == nullptr) break;
      Sums& sums = by_name[kind.name.load()];
      sums = {sums.calls + kind.calls, sums.bytes + kind.bytes, sums.queued + kind.queued,
              sums.waiting + kind.waiting, sums.moving + kind.moving};
    }
  }
  const TickScale scale;
  std::map<std::string, Json> kinds;
  for (const auto& [name, sums] : by_name) {
    kinds[name] = Json::object({{"calls", sums.calls},
                                {"bytes", sums.bytes},
                                {"seconds_queued", in_seconds(scale.length_of(sums.queued))},
                                {"seconds_waiting", in_seconds(scale.length_of(sums.waiting))},
                                {"seconds_moving", in_seconds(scale.length_of(sums.moving))}});
  }
  return kinds;
}

Json CallLog::timeline(int64_t count, const TickScale& now) const {
  const auto from_now = [&](Ticks ticks) -> int64_t {
    return std::chrono::nanoseconds(now.length_of(ticks - now.ticks())).count();
  };
  const auto entry = [](const char* name, const std::string& description, int64_t bytes,
                        bool has_ended, const std::vector<Json>& times) {
    return Json::object({{"name", name},
                         {"description", description},
                         {"bytes", bytes},
                         {"has_ended", has_ended},
                         {"times", times}});
  };
  const auto stages = [&](const CallTimes& times) {
    const CallTimes all = times.completed(now.ticks());
    return std::vector<Json>{from_now(all.called), from_now(all.started), from_now(all.missed),
                             from_now(all.arrived), from_now(all.ended)};
  };
  const auto describe_message = [](const char* name, int64_t peer, int64_t tag) {
    return concat(name, " (", peer < 0 ? "any rank" : name_rank(peer).str(), ", tag ", tag, ')');
  };
  std::vector<Json> collectives;
  for (const auto& [number, call, times] : recent_calls(count)) {
    collectives.push_back(
        entry(call.name, call.describe(number), call.bytes, times.ended != 0, stages(times)));
  }
  std::vector<LoggedMessage> ended;
  std::vector<MessageWait> pending;
  {
    const std::lock_guard lock(mutex_);
    for (int64_t back = std::min(count, std::ssize(ended_messages_)); back > 0; --back) {
      ended.push_back(ended_messages_[(ended_message_count_ - back) % kKept]);
    }
    for (const Awaited* awaited : awaited_) pending.push_back(awaited->wait_);
  }
  std::vector<Json> messages;
  messages.reserve(ended.size() + pending.size());
  for (const auto& [name, bytes, peer, tag, times] : ended) {
    messages.push_back(entry(name, describe_message(name, peer, tag), bytes, true, stages(times)));
  }
  for (const MessageWait& wait : pending) {
    const int64_t end = 0;
    const int64_t since = std::min(end, std::chrono::nanoseconds(wait.since - now.time()).count());
    messages.push_back(entry(wait.call.name, describe_message(wait.call.name, wait.peer, wait.tag),
                             wait.call.bytes, false, {since, since, since, end, end}));
  }
  return Json::object({{"collectives", collectives}, {"messages", messages}});
}

int64_t CallLog::permille_held_up(Clock::duration period) const {
  const TickScale now;
  std::vector<Clock::duration> waits;
  Clock::duration covered{};
  for (const LoggedCall& logged : recent_calls(kKept)) {
    const CallTimes times = logged.times.completed(now.ticks());
    const Clock::duration age = now.length_of(now.ticks() - times.started);
    if (age > period) continue;
    waits.push_back(now.length_of(times.waiting()));
    covered = std::max(covered, age);
  }
  if (waits.empty() || covered <= Clock::duration()) return 0;
  const Clock::duration latency = 2 * std::ranges::min(waits) + Millis(1);
  Clock::duration held_up{};
  for (const Clock::duration wait : waits) held_up += wait > latency ? wait : Clock::duration();
  return std::min<int64_t>(1000 * held_up / covered, 1000);
}

}  // namespace ddpffi
