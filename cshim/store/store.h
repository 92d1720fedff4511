// A key-value store through which ranks meet. Includes no torch header.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/waiting.h"

namespace ddpffi {

class StoreBackend;
class StoreCall;

using Keys = std::vector<std::string>;
using Values = std::vector<std::string>;
using Entries = std::vector<std::pair<std::string, std::string>>;

// The keys of a backend that start with a prefix. What all kinds of store share is here: limits,
// waiting and timeouts. Copies are views of the same keys. See ddpffi.h for what each call means.
class Store {
 public:
  explicit Store(std::shared_ptr<StoreBackend> backend);

  // The keys that start with `prefix` and a slash. As in c10d, the two share one timeout.
  Store with_prefix(const std::string& prefix) const;
  // A view whose calls take `timeout`, whatever the store's is. A silent server gets a second
  // even so, or a fifth of that if `timeout` is zero.
  Store with_timeout(Millis timeout) const;
  // A view whose calls end with DDP_ERROR_CLOSED at close(). Other holders of the store go on.
  Store until_closed() const;
  void close();

  void set(const std::string& key, const std::string& value) const;
  void multi_set(Entries entries) const;
  // Does not wait for the key, even if someone deletes it meanwhile.
  std::optional<std::string> try_get(const std::string& key) const;
  std::optional<Values> try_multi_get(const Keys& keys) const;
  std::string get(const std::string& key) const;
  Values multi_get(const Keys& keys) const;
  int64_t add(const std::string& key, int64_t amount) const;
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) const;
  void append(const std::string& key, const std::string& value) const;
  void wait(const Keys& keys) const;
  bool check(const Keys& keys) const;
  bool delete_key(const std::string& key) const;
  int64_t num_keys() const;

  // Between calls. In a large job, a store that serves only the meeting hangs up until the next.
  void rest() const;
  // Tries to replace a connection that has ended. No other call does, because the server at that
  // address may be a new one, with none of the keys.
  void reconnect() const;

  Millis timeout() const;
  void set_timeout(Millis timeout) const;
  std::optional<int64_t> port() const;
  // This machine's numeric address on the route to the store's server, if it has a server. Other
  // hosts can most likely reach us there.
  std::optional<std::string> local_address() const;

 private:
  StoreCall begin_call() const;
  std::string full_key(const std::string& key) const;
  Keys full_keys(const Keys& keys) const;
  void sleep_for_keys(const Keys& full, StoreCall& call) const;

  std::shared_ptr<StoreBackend> backend_;
  std::string prefix_;
  std::optional<Millis> own_timeout_;
  std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>(false);
  bool ends_at_close_ = false;
};

// Every call checks its values. This is for refusing one before copying it.
void require_value_fits(size_t size);

std::shared_ptr<Store> open_hash_store(Millis timeout);
std::shared_ptr<Store> open_file_store(const std::string& path, int64_t world_size, Millis timeout);

}  // namespace ddpffi
