// The store that a c10d backend sets itself up through. Backends only set keys and wait for them.
#pragma once

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/poll.h"
#include "base/wire.h"
#include "control/team.h"
#include "store/store.h"

namespace ddpffi {

class SetupStore : public c10d::HashStore {
 public:
  using Value = std::vector<uint8_t>;

  void set(const std::string& key, const Value& value) override {
    HashStore::set(key, value);
    publish(key, std::string(value.begin(), value.end()));
  }
  Value get(const std::string& key) override {
    wait({key}, timeout_);
    return HashStore::get(key);
  }
  void wait(const Keys& keys) override { wait(keys, timeout_); }
  void wait(const Keys& keys, const Millis& /*timeout*/) override {
    WaitContext waiter(group_, "connecting the backend", timeout_, scope_);
    for (const std::string& key : keys) {
      while (!check({key})) fetch(key, waiter);
    }
  }
  std::vector<Value> multiGet(const Keys& keys) override {
    wait(keys);
    return HashStore::multiGet(keys);
  }
  // This makes Gloo use only the methods above.
  bool hasExtendedApi() const override { return false; }

 protected:
  // The timeout is longer than the caller's, whose error names the late ranks.
  SetupStore(Team team, const WaitContext& waiter)
      : team_(std::move(team)), group_(waiter.group()), scope_(waiter.scope()) {
    timeout_ = waiter.timeout() + std::chrono::seconds(5);
  }

  virtual void publish(const std::string& key, const std::string& value) = 0;
  // Waits for some key of a peer's, which need not be `key`, and calls remember() with it.
  virtual void fetch(const std::string& key, WaitContext& waiter) = 0;

  void remember(const std::string& key, const std::string& value) {
    HashStore::set(key, Value(value.begin(), value.end()));
  }

  const Team team_;
  const RankSet group_;
  const WaitContext::Scope scope_;
};

// Sends every key to all peers, so the group no longer needs the store of its rendezvous. With it
// goes a nonce for each peer, by which that peer can know this rank on the backend's connections.
class LinkedSetupStore final : public SetupStore {
 public:
  LinkedSetupStore(Team team, const WaitContext& waiter) : SetupStore(std::move(team), waiter) {
    for (const int64_t peer : team_.others()) nonces_to_[peer] = random_token();
  }

  // Call these two once the backend is set up.
  const std::string& nonce_to(int64_t peer) const { return nonces_to_.at(peer); }
  const std::string& nonce_from(int64_t peer, WaitContext& waiter) {
    while (!nonces_from_.contains(peer)) fetch("", waiter);
    return nonces_from_.at(peer);
  }

 private:
  struct Entry {
    auto fields() { return std::tie(key, value, sender, nonce); }
    std::string key;
    std::string value;
    int64_t sender = 0;
    std::string nonce;
  };

  Topic topic() const {
    return scope_ == WaitContext::kCollective ? Topic::kStore : Topic::kPairStore;
  }
  void publish(const std::string& key, const std::string& value) override {
    for (const auto& [peer, nonce] : nonces_to_) {
      team_.peer_table().relay(team_.in_group(Ranks{peer})[0], topic(),
                               encode(Entry{key, value, team_.rank(), nonce}));
    }
  }
  void fetch(const std::string& /*key*/, WaitContext& waiter) override {
    const auto entry = decode<Entry>(team_.receive_any(topic(), waiter).body);
    remember(entry.key, entry.value);
    nonces_from_[entry.sender] = entry.nonce;
  }

  std::map<int64_t, std::string> nonces_to_;
  std::map<int64_t, std::string> nonces_from_;
};

// Uses the keys of stock torch.distributed's default group. Stock puts them under one more prefix
// when it made the store itself, which we cannot know, so this writes and reads both.
class C10dSetupStore final : public SetupStore {
 public:
  C10dSetupStore(Team team, const WaitContext& waiter, const ddpffi::Store& store)
      : SetupStore(std::move(team), waiter),
        stores_{store.with_prefix("default_pg/0//cpu/"), store.with_prefix("0//cpu/")} {
    store.admit_stock_clients();
  }

 private:
  void publish(const std::string& key, const std::string& value) override {
    for (const ddpffi::Store& store : stores_) store.set(key, value);
  }
  void fetch(const std::string& key, WaitContext& waiter) override {
    const auto is_found = [&] {
      for (const ddpffi::Store& store : stores_) {
        if (const auto value = store.try_get(key)) return remember(key, *value), true;
      }
      waiter.check(team_, WaitContext::kNobody, [&] { return team_.others(); });
      return false;
    };
    poll_until(kForever, is_found, Backoff(Millis(5)));
  }

  std::vector<ddpffi::Store> stores_;
};

}  // namespace ddpffi
