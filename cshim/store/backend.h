// What each kind of store provides. Store has already prefixed and checked the keys. Only sleep()
// waits for a key.
#pragma once

#include <atomic>
#include <optional>

#include "base/error.h"
#include "base/poll.h"
#include "base/process.h"
#include "net/address.h"

namespace ddpffi {

using Keys = std::vector<std::string>;
using Values = std::vector<std::string>;
using Entries = std::vector<std::pair<std::string, std::string>>;

// The limits of c10d's TCP server, which all kinds of store enforce. That server counts the slash
// that clients put before each key.
inline constexpr size_t kMaxKeyBytes = 8 * 1024 - 1;
inline constexpr size_t kMaxValueBytes = size_t{8} << 20;
inline constexpr size_t kMaxKeysPerCall = size_t{128} << 10;

// The deadline of one call of a store, and its other reasons to stop waiting.
class StoreCall {
 public:
  explicit StoreCall(Millis timeout, const std::atomic<bool>* closed = nullptr);

  Millis timeout() const { return deadline_.timeout(); }
  Deadline& deadline() { return deadline_; }
  bool expired() { return deadline_.expired(); }
  Millis next_sleep() { return deadline_.next_sleep(); }
  // Whether to give up on an answer asked for at that time. It gets some time even
  // after the deadline, so that a short timeout still finds a key that is there.
  bool overdue(RunningTime asked);

  // Returns a function that polls failures, and is true once an answer that is asked for now is
  // overdue or has taken `longest`.
  std::function<bool()> gives_up(Millis longest = kForever);

  // Throws if the store was closed or the runtime interrupts. Call it with no lock held.
  void poll_failures() const;
  // Sleeps, a little longer each time up to the `longest` of the first pause, and polls failures.
  void pause(Millis longest = Millis(10));

  // The index of the key that was missing at this call's last look, where the next look starts.
  size_t last_missing = 0;

 private:
  Deadline deadline_;
  const std::atomic<bool>* closed_;
  std::optional<Backoff> backoff_;
};

class StoreBackend {
 public:
  explicit StoreBackend(Millis timeout) : timeout(timeout) {}
  virtual ~StoreBackend() = default;

  virtual void set(Entries entries, StoreCall& call) = 0;
  // Returns nothing unless all keys exist.
  virtual std::optional<Values> try_get(const Keys& keys, StoreCall& call) = 0;
  virtual int64_t add(const std::string& key, int64_t amount, StoreCall& call) = 0;
  virtual std::string compare_set(const std::string& key, const std::string& expected,
                                  const std::string& desired, StoreCall& call) = 0;
  virtual void append(const std::string& key, const std::string& value, StoreCall& call) = 0;
  virtual bool check(const Keys& keys, StoreCall& call) = 0;
  virtual bool erase(const std::string& key, StoreCall& call) = 0;
  virtual int64_t count(const std::string& prefix, StoreCall& call) = 0;

  // Returns when the keys may exist, or sooner, and at the latest when the call expires.
  virtual void sleep(const Keys& /*keys*/, StoreCall& call) { call.pause(); }
  virtual void release_connection() {}
  virtual void reconnect(StoreCall& /*call*/) {}
  virtual void admit_stock_clients() {}
  virtual std::optional<int64_t> port() { return std::nullopt; }
  virtual Route route(StoreCall& /*call*/) { return {}; }
  virtual bool is_served_here() { return false; }
  // A compare_set on the key of a note (see store/wire.h), with no prefix. Without a server, all
  // notes are missing.
  virtual std::string compare_set_note(const std::string& /*key*/, const std::string& expected,
                                       const std::string& /*desired*/, StoreCall& /*call*/) {
    return expected;
  }
  // Returns the note, which is empty if it is missing.
  std::string note(std::string_view key, StoreCall& call);
  // What to add to the message of a timeout: the client that the server has refused last, if any.
  std::string explain_timeout(StoreCall& call);

  std::atomic<Millis> timeout;
  const uint64_t generation = fork_generation();

 protected:
  // Throws what add() should, since c10d's stores refuse an addition by hanging up, or not at all.
  void prepare_stock_add(const std::string& key, int64_t amount, StoreCall& call);
};

// The whole of `text` as a decimal number.
std::optional<int64_t> parse_integer(std::string_view text);
// What add() leaves in a key that holds `value`. Refuses a non-number and an overflow. As in c10d,
// the number may have spaces around it and a plus sign, and an empty value is 0.
int64_t counter_plus(std::string_view key, std::string_view value, int64_t amount);

}  // namespace ddpffi
