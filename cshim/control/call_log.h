// What one rank has done in one group, and what it is waiting for. Any thread may read it.
//
// A collective that never waits only stores a few numbers here: it takes no lock, and of the clocks
// it reads only the cycle counter.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <optional>

#include "base/process.h"
#include "base/text.h"
#include "control/call_times.h"

namespace ddpffi {

class Json;

// The name of call 0 of every group, in messages and on the status page.
inline constexpr const char* kForming = "forming the process group";

// Every field is a whole word, so that a record can be copied as atomics. The strings that it
// points to must last as long as the process.
struct CallRecord {
  static constexpr int64_t kNone = -1;

  // "all_reduce #12 (float32 [100, 8])". A message has no number.
  std::string describe(int64_t number = kNone) const;

  const char* name = "";
  // Equal for calls that match.
  uint64_t hash = 0;
  // The total of the call's tensors.
  int64_t bytes = 0;
  // These describe the first tensor. A shape with more than five dimensions is flattened.
  int64_t dtype = kNone;
  int64_t dimensions = 0;
  std::array<int64_t, 5> shape{};
  // Null for a sum, and for a call that reduces nothing.
  const char* reduction = nullptr;
  int64_t root = kNone;
};

// A group's last collectives, which are numbered from 1, in a form that other ranks can read.
struct History {
  struct Call {
    auto fields() { return std::tie(hash, words); }

    uint64_t hash = 0;
    // The call's description, without its number.
    std::string words;
  };

  auto fields() { return std::tie(first, calls); }
  int64_t last() const { return first + std::ssize(calls) - 1; }
  const Call& at(int64_t number) const { return calls[number - first]; }

  int64_t first = 1;
  std::vector<Call> calls;
};

// A send or receive that a thread waits for.
struct MessageWait {
  CallRecord call;
  bool is_send;
  // May be DDP_ANY_SOURCE.
  int64_t peer;
  int64_t tag;
  Clock::time_point since;
  // Whether the peer has posted the matching receive or send.
  bool is_moving = false;
};

// A send or receive that has ended.
struct LoggedMessage {
  const char* name;
  int64_t bytes;
  int64_t peer;
  int64_t tag;
  CallTimes times;
};

class CallLog {
 public:
  // How many collectives the log keeps, and how many messages.
  static constexpr int64_t kKept = 512;

  struct CallWait {
    int64_t number;
    CallRecord call;
    Clock::time_point since;
    // The ranks that the transport waits for. They may be in the call too, waiting for others.
    Ranks missing;
    // Whether a thread of the runtime is blocked until the call ends.
    bool blocks;
  };

  // A thread holds one while it waits for a send or receive.
  class Awaited {
   public:
    Awaited(CallLog& call_log, const MessageWait& wait, const std::atomic<bool>& is_moving);
    Awaited(const Awaited&) = delete;
    Awaited& operator=(const Awaited&) = delete;
    ~Awaited();

   private:
    friend CallLog;

    CallLog& call_log_;
    const MessageWait wait_;
    const std::atomic<bool>& is_moving_;
    // Later than `wait_.since` if an earlier wait for the same message timed out.
    const Clock::time_point resumed_ = Clock::now();
  };

  // A new log is inside call 0, which is the forming of the group.
  CallLog();

  // Only the thread that runs the group's current collective may call these two. `called` is when
  // the call entered a queue, or 0 if it did not.
  void begin_call(const CallRecord& call, Ticks called) {
    const int64_t number = calls() + 1;
    Slot& slot = slot_of(number);
    slot.write(call);
    current_name_ = call.name;
    current_bytes_ = call.bytes;
    slot.called.store(called, std::memory_order_relaxed);
    slot.started.store(read_ticks(), std::memory_order_relaxed);
    for (auto* stage : {&slot.missed, &slot.arrived, &slot.ended}) {
      stage->store(0, std::memory_order_relaxed);
    }
    bytes_.store(bytes_.load(std::memory_order_relaxed) + call.bytes, std::memory_order_relaxed);
    state_.store(on_library_thread() ? kInBackground : kInForeground, std::memory_order_relaxed);
    calls_.store(number, std::memory_order_release);
  }
  void end_call() {
    if (const int64_t number = calls(); number > 0) {
      Slot& slot = slot_of(number);
      // If the transport could not tell when the peers arrived, all the time counts as moving.
      if (slot.arrived == 0) slot.missed.store(0, std::memory_order_relaxed);
      slot.ended.store(read_ticks(), std::memory_order_relaxed);
      totals_.add(current_name_, current_bytes_, slot.times().completed(0));
    }
    state_.store(kBetweenCalls, std::memory_order_relaxed);
    if (waiting_since_.load(std::memory_order_relaxed) != Clock::time_point()) end_wait();
  }
  // A call counts as waiting from its first note_wait until it ends.
  void note_wait(Clock::time_point now) {
    if (waiting_since_.load(std::memory_order_relaxed) != Clock::time_point()) return;
    waiting_since_ = now;
    Slot& slot = slot_of(calls());
    if (slot.arrived == 0) slot.missed.store(read_ticks(), std::memory_order_relaxed);
  }
  void note_wait(const Ranks& missing);
  // All ranks are known to be in the call. Only the first note of a call counts.
  void note_arrival() {
    Slot& slot = slot_of(calls());
    if (slot.arrived != 0) return;
    slot.arrived.store(slot.missed != 0 ? read_ticks() : slot.started.load(),
                       std::memory_order_relaxed);
  }
  void count_message(int64_t bytes) {
    messages_.fetch_add(1, std::memory_order_relaxed);
    message_bytes_.fetch_add(bytes, std::memory_order_relaxed);
  }
  void end_message(const LoggedMessage& message);
  // The call in progress will never end.
  void abandon_call();

  int64_t calls() const { return calls_.load(std::memory_order_acquire); }
  bool is_in_call() const { return state_ != kBetweenCalls; }
  int64_t messages() const { return messages_; }
  int64_t bytes() const { return bytes_ + message_bytes_; }
  // Includes the waits in progress, but not the forming of the group.
  Clock::duration time_waited(Clock::time_point now) const;
  History history() const;
  // The call in progress, or else the last that ended.
  CallRecord last_call() const { return slot_of(calls()).read(); }
  std::optional<CallWait> call_wait() const;
  // The oldest of the sends and receives that threads are waiting for.
  std::optional<MessageWait> message_wait() const;
  // What PG_stats gives.
  Json stats() const;
  // The last `count` collectives and messages, with their times in nanoseconds from `now`.
  Json timeline(int64_t count, const TickScale& now) const;
  // The share of the last `period` that collectives spent waiting for ranks that came late. A wait
  // that is about as short as the shortest is left out, since that is the network's latency.
  int64_t permille_held_up(Clock::duration period) const;

 private:
  enum State : uint8_t { kBetweenCalls, kInForeground, kInBackground };
  using Words = std::array<uint64_t, sizeof(CallRecord) / sizeof(uint64_t)>;

  struct Slot {
    void write(const CallRecord& call) {
      const auto source = std::bit_cast<Words>(call);
#pragma GCC unroll 16
      for (size_t i = 0; i < words.size(); ++i)
        words[i].store(source[i], std::memory_order_release);
    }
    // A record that is overwritten meanwhile mixes two calls, but each of its fields is valid.
    CallRecord read() const {
      Words copy{};
#pragma GCC unroll 16
      for (size_t i = 0; i < words.size(); ++i) copy[i] = words[i];
      return std::bit_cast<CallRecord>(copy);
    }
    CallTimes times() const { return {called, started, missed, arrived, ended}; }

    std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words{};
    std::atomic<Ticks> called{0}, started{0}, missed{0}, arrived{0}, ended{0};
  };
  struct LoggedCall {
    int64_t number;
    CallRecord call;
    CallTimes times;
  };

  // The length of a History.
  static constexpr int64_t kRemembered = 32;

  Slot& slot_of(int64_t number) { return slots_[static_cast<uint64_t>(number) % kKept]; }
  const Slot& slot_of(int64_t number) const {
    return slots_[static_cast<uint64_t>(number) % kKept];
  }
  // The last `count` calls, oldest first, less those that were overwritten meanwhile.
  std::vector<LoggedCall> recent_calls(int64_t count) const;
  Json describe_kinds() const;
  void end_wait();

  std::atomic<int64_t> calls_{0};
  std::atomic<int64_t> bytes_{0};
  std::atomic<State> state_{kInForeground};
  std::atomic<Clock::time_point> waiting_since_{};
  std::atomic<Clock::rep> waited_{0};
  std::atomic<int64_t> messages_{0};
  std::atomic<int64_t> message_bytes_{0};
  std::vector<Slot> slots_ = std::vector<Slot>(kKept);
  CallTotals totals_;
  // Only the thread that runs the current call uses these two.
  const char* current_name_ = "";
  int64_t current_bytes_ = 0;

  mutable std::mutex mutex_;
  int64_t missing_in_call_ = 0;
  Ranks missing_;
  std::vector<const Awaited*> awaited_;
  // A ring, in which the message numbered n from 0 has the index n % kKept.
  std::vector<LoggedMessage> ended_messages_;
  int64_t ended_message_count_ = 0;
  CallTotals message_totals_;
};

}  // namespace ddpffi
