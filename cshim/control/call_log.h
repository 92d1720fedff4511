// What one rank has done in one group, and what it is waiting for. Any thread may read it.
//
// A call that never waits only stores a few numbers here: it takes no lock and reads no clock.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <optional>

#include "base/process.h"
#include "base/text.h"
#include "base/waiting.h"

namespace ddpffi {

class Json;

// All whole words, so that it can be copied as atomics. Its texts last as long as the process.
struct CallRecord {
  static constexpr int64_t kNone = -1;

  // "all_reduce #12 (float32 [100, 8])". A message has no number.
  std::string describe(int64_t number = kNone) const;

  const char* name = "";
  // Equal for calls that match.
  uint64_t hash = 0;
  // Of all its tensors.
  int64_t bytes = 0;
  // Of the first. A shape that does not fit is flattened.
  int64_t dtype = kNone;
  int64_t dimensions = 0;
  std::array<int64_t, 5> shape{};
  // Unless it is a sum.
  const char* reduction = nullptr;
  int64_t root = kNone;
};

// A group's last collectives, which are numbered from 1.
struct History {
  int64_t last() const { return first + std::ssize(calls) - 1; }
  const CallRecord& at(int64_t number) const { return calls[number - first]; }

  int64_t first = 1;
  std::vector<CallRecord> calls;
};

// A send or receive that a thread waits for.
struct MessageWait {
  CallRecord call;
  bool is_send;
  // May be DDP_ANY_SOURCE.
  int64_t peer;
  int64_t tag;
  Clock::time_point since;
  // Its counterpart has been called.
  bool is_moving = false;
};

class Logbook {
 public:
  struct CallWait {
    int64_t number;
    CallRecord call;
    Clock::time_point since;
    // As the transport sees it, so they may be in the call too.
    Ranks missing;
    // Whether a thread of the host's stands still meanwhile.
    bool blocks;
  };

  // While one lasts, a thread of the host's waits for a collective that runs on another.
  class Blocked {
   public:
    Blocked() { blocked_threads += count_; }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() { blocked_threads -= count_; }

   private:
    const int count_ = on_library_thread() ? 0 : 1;
  };

  // While one lasts, a thread waits for the message.
  class Awaited {
   public:
    Awaited(Logbook& logbook, const MessageWait& wait, const std::atomic<bool>& is_moving);
    Awaited(const Awaited&) = delete;
    Awaited& operator=(const Awaited&) = delete;
    ~Awaited();

   private:
    friend Logbook;

    Logbook& logbook_;
    const MessageWait wait_;
    const std::atomic<bool>& is_moving_;
    // Later than the wait's start, if that was taken up again after a time limit.
    const Clock::time_point resumed_ = Clock::now();
  };

  // It starts inside call 0, which is the group's forming.
  Logbook();

  // These two are for the thread that has the group's turn.
  void begin_call(const CallRecord& call) {
    const int64_t number = calls() + 1;
    write(number, call);
    bytes_.store(bytes_.load(std::memory_order_relaxed) + call.bytes, std::memory_order_relaxed);
    state_.store(on_library_thread() ? kInBackground : kInForeground, std::memory_order_relaxed);
    calls_.store(number, std::memory_order_release);
  }
  void end_call() {
    state_.store(kBetweenCalls, std::memory_order_relaxed);
    if (waiting_since_.load(std::memory_order_relaxed) != Clock::time_point()) end_wait();
  }
  // A call counts as waiting from the first of these to its end.
  void note_wait(Clock::time_point now) {
    if (waiting_since_.load(std::memory_order_relaxed) == Clock::time_point()) waiting_since_ = now;
  }
  void note_wait(const Ranks& missing);
  void count_message(int64_t bytes) {
    messages_.fetch_add(1, std::memory_order_relaxed);
    message_bytes_.fetch_add(bytes, std::memory_order_relaxed);
  }
  // The call in progress will never end.
  void abandon_call();

  int64_t calls() const { return calls_.load(std::memory_order_acquire); }
  bool is_in_call() const { return state_ != kBetweenCalls; }
  int64_t messages() const { return messages_; }
  int64_t bytes() const { return bytes_ + message_bytes_; }
  // With the waits in progress, and without the forming.
  Clock::duration time_waited(Clock::time_point now) const;
  History history() const;
  // The one in progress, if any is.
  CallRecord last_call() const { return read(calls()); }
  std::optional<CallWait> call_wait() const;
  // The oldest.
  std::optional<MessageWait> message_wait() const;
  // What PG_stats gives.
  Json stats() const;

 private:
  enum State : uint8_t { kBetweenCalls, kInForeground, kInBackground };
  using Words = std::array<uint64_t, sizeof(CallRecord) / sizeof(uint64_t)>;

  static constexpr int64_t kRemembered = 32;
  // More, so that a reader is seldom overtaken.
  static constexpr uint64_t kSlots = 2 * kRemembered;

  void write(int64_t number, const CallRecord& call) {
    const auto words = std::bit_cast<Words>(call);
    auto& slot = slots_[number % kSlots];
#pragma GCC unroll 16
    for (size_t i = 0; i < words.size(); ++i) slot[i].store(words[i], std::memory_order_release);
  }
  CallRecord read(int64_t number) const;
  void end_wait();

  static inline std::atomic<int> blocked_threads{0};

  std::atomic<int64_t> calls_{0};
  std::atomic<int64_t> bytes_{0};
  std::atomic<State> state_{kInForeground};
  std::atomic<Clock::time_point> waiting_since_{};
  std::atomic<Clock::rep> waited_{0};
  std::atomic<int64_t> messages_{0};
  std::atomic<int64_t> message_bytes_{0};
  std::array<std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>>, kSlots> slots_{};

  mutable std::mutex mutex_;
  int64_t missing_in_call_ = 0;
  Ranks missing_;
  std::vector<const Awaited*> awaited_;
};

}  // namespace ddpffi
