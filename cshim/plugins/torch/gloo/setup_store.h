// The store that a c10d backend sets itself up through. Backends only set keys and wait for them.
#pragma once

#include <torch/csrc/distributed/c10d/HashStore.hpp>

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
    Watch watch(group_, "connecting the backend", timeout_, scope_);
    for (const std::string& key : keys) {
      while (!check({key})) fetch(key, watch);
    }
  }
  std::vector<Value> multiGet(const Keys& keys) override {
    wait(keys);
    return HashStore::multiGet(keys);
  }
  // Keeps Gloo to the calls above.
  bool hasExtendedApi() const override { return false; }

 protected:
  // The watch's own wait runs out first.
  SetupStore(Team team, const Watch& watch)
      : team_(std::move(team)), group_(watch.group()), scope_(watch.scope()) {
    timeout_ = watch.timeout() + std::chrono::seconds(5);
  }

  virtual void publish(const std::string& key, const std::string& value) = 0;
  // Waits a while, and remembers what it has learned, which need not be `key` yet.
  virtual void fetch(const std::string& key, Watch& watch) = 0;

  void remember(const std::string& key, const std::string& value) {
    HashStore::set(key, Value(value.begin(), value.end()));
  }

  const Team team_;
  const Team group_;
  const Watch::Scope scope_;
};

// Sends every key to all peers, so the group needs nothing more of the store that it met through.
class LinkedSetupStore final : public SetupStore {
 public:
  LinkedSetupStore(Team team, const Watch& watch) : SetupStore(std::move(team), watch) {}

 private:
  Topic topic() const { return scope_ == Watch::kCollective ? Topic::kStore : Topic::kPairStore; }
  void publish(const std::string& key, const std::string& value) override {
    const Writer entry = Writer().text(key).text(value);
    for (const int64_t peer : team_.in_group(team_.others())) {
      team_.roster().relay(peer, topic(), entry.bytes());
    }
  }
  void fetch(const std::string& /*key*/, Watch& watch) override {
    const Message message = team_.receive_any(topic(), watch);
    Reader entry(message.body);
    const std::string key = entry.text();
    remember(key, entry.text());
  }
};

// Uses the keys of stock torch.distributed's default group. Stock puts them under one more prefix
// when it made the store itself, which we cannot know, so this writes and reads both.
class StockSetupStore final : public SetupStore {
 public:
  StockSetupStore(Team team, const Watch& watch, const ddpffi::Store& store)
      : SetupStore(std::move(team), watch),
        places_{store.with_prefix("default_pg/0//cpu/"), store.with_prefix("0//cpu/")} {}

 private:
  void publish(const std::string& key, const std::string& value) override {
    for (const ddpffi::Store& place : places_) place.set(key, value);
  }
  void fetch(const std::string& key, Watch& watch) override {
    for (const ddpffi::Store& place : places_) {
      if (const auto value = place.try_get(key)) return remember(key, *value);
    }
    watch.check(team_, Watch::kNobody, [&] { return team_.others(); });
    std::this_thread::sleep_for(Millis(5));
  }

  std::vector<ddpffi::Store> places_;
};

}  // namespace ddpffi
