// What each kind of store provides. Keys arrive whole and checked, and only sleep() waits for one.
#pragma once

#include <string_view>

#include "base/error.h"
#include "base/process.h"
#include "store/store.h"

namespace ddpffi {

// The limits of c10d's TCP server, which all kinds keep. It counts a slash before each key.
inline constexpr size_t kMostKeyBytes = 8 * 1024 - 1;
inline constexpr size_t kMostValueBytes = size_t{8} << 20;
inline constexpr size_t kMostKeysPerCall = size_t{128} << 10;

// One call's reasons to stop waiting.
class StoreCall {
 public:
  explicit StoreCall(Millis timeout, const std::atomic<bool>* closed = nullptr);

  Millis timeout() const { return deadline_.timeout(); }
  bool expired() { return deadline_.expired(); }
  Millis next_sleep() { return deadline_.next_sleep(); }
  // Whether to give up on an answer asked for at `asked`. An answer always gets a moment, so that
  // a short timeout still finds a key that is there.
  bool overdue(Clock::time_point asked);

  // For one answer: looks around, and gives up when it is overdue or has taken `longest`.
  std::function<bool()> patience(Millis longest = kForever);

  // Throws if the store was closed or the host interrupts. Hold no lock.
  void look_around() const;
  // Sleeps, a little longer each time up to `longest`, and looks around.
  void pause(Millis longest = Millis(10));

 private:
  Deadline deadline_;
  const std::atomic<bool>* closed_;
  std::chrono::microseconds pause_{100};
};

class StoreBackend {
 public:
  explicit StoreBackend(Millis timeout) : timeout(timeout) {}
  StoreBackend(const StoreBackend&) = delete;
  StoreBackend& operator=(const StoreBackend&) = delete;
  virtual ~StoreBackend() = default;

  virtual void set(Entries entries, StoreCall& call) = 0;
  // Nothing unless all keys exist.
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
  virtual void rest() {}
  virtual void reconnect(StoreCall& /*call*/) {}
  virtual std::optional<int64_t> port() { return std::nullopt; }
  virtual std::optional<std::string> local_address(StoreCall& /*call*/) { return std::nullopt; }

  std::atomic<Millis> timeout;
  const uint64_t generation = fork_generation();
};

// A forked child leaks the backend: its threads are gone, and its file is the parent's to close.
template <class Backend, class... Arguments>
std::shared_ptr<Store> make_store(Arguments&&... arguments) {
  const auto destroy = [](StoreBackend* backend) {
    if (backend->generation == fork_generation()) delete backend;
  };
  return std::make_shared<Store>(
      std::shared_ptr<StoreBackend>(new Backend(std::forward<Arguments>(arguments)...), destroy));
}

// The whole of `text` as a decimal number.
std::optional<int64_t> parse_integer(std::string_view text);
// What add() leaves in a key that holds `value`. Refuses a non-number and an overflow.
int64_t counter_plus(std::string_view key, std::string_view value, int64_t amount);

}  // namespace ddpffi
