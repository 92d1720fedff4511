// A key-value store through which ranks find each other.
#pragma once

#include "store/backend.h"

namespace ddpffi {

// The keys of a backend that start with a prefix. What all kinds of store share is here: limits,
// waiting and timeouts. Copies are views of the same keys. See ddpffi.h for what each call means.
class Store {
 public:
  explicit Store(std::shared_ptr<StoreBackend> backend) : backend_(std::move(backend)) {}

  // The keys that start with `prefix` and a slash. As in c10d, the two share one timeout.
  Store with_prefix(const std::string& prefix) const;
  // A view whose calls take `timeout`, whatever the store's is. Even so, a server gets a second to
  // answer, or 0.2 s if `timeout` is zero.
  Store with_timeout(Millis timeout) const;
  // A view whose calls end with DDP_ERROR_CLOSED at close(). Other holders of the store go on.
  Store until_closed() const;
  void close() { *closed_ = true; }

  void set(const std::string& key, std::string value) const;
  void multi_set(Entries entries) const;
  // Does not wait for the key, even if someone deletes it meanwhile.
  std::optional<std::string> try_get(const std::string& key) const;
  std::optional<Values> try_multi_get(const Keys& keys) const;
  std::string get(const std::string& key) const { return std::move(multi_get({key}).front()); }
  Values multi_get(Keys keys) const;
  int64_t add(const std::string& key, int64_t amount) const;
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) const;
  void append(const std::string& key, const std::string& value) const;
  void wait(Keys keys) const;
  bool check(Keys keys) const;
  bool delete_key(const std::string& key) const;
  int64_t num_keys() const;

  // Closes the connection until the next call, if TcpOptions::releases_connection is set. That lets
  // a server handle more ranks than it has descriptors.
  void release_connection() const { backend_->release_connection(); }
  // Tries to replace a connection that has ended. No other call does, because the server at that
  // address may be a new one, with none of the keys.
  void reconnect() const;
  // If this process runs the server, it lets stock clients in from now on, with no key.
  void admit_stock_clients() const { backend_->admit_stock_clients(); }

  Millis timeout() const { return own_timeout_.value_or(backend_->timeout); }
  void set_timeout(Millis timeout) const { backend_->timeout = timeout; }
  std::optional<int64_t> port() const { return backend_->port(); }
  // The ends of the connection to the store's server, if it has one.
  Route route() const;
  // Whether this process runs that server.
  bool is_served_here() const { return backend_->is_served_here(); }

  // Reads one of the server's notes: see store/wire.h.
  std::string note(std::string_view key) const;
  // What to add to the message of a timeout: the client that the server has refused last, if any.
  std::string explain_timeout() const;
  // Marks these keys as that job's for as long as the server lasts. Only its first claim counts.
  void claim_for(const std::string& job) const;
  std::optional<std::string> claimant() const;

 private:
  StoreCall begin_call() const;
  std::string full_key(std::string key) const;
  Keys full_keys(Keys keys) const;
  void sleep_for_keys(const Keys& full, StoreCall& call) const;

  std::shared_ptr<StoreBackend> backend_;
  std::string prefix_;
  std::optional<Millis> own_timeout_;
  std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>(false);
  bool ends_at_close_ = false;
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

// Every call checks the size of its values. This lets a caller refuse one before copying it.
void require_value_fits(size_t size);

std::shared_ptr<Store> open_hash_store(Millis timeout);
std::shared_ptr<Store> open_file_store(const std::string& path, int64_t world_size, Millis timeout);

}  // namespace ddpffi
