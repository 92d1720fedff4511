// A store with all its keys in this process's memory: the hash store, and the file store's copy.
#pragma once

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "store/backend.h"

namespace ddpffi {

class TableBackend : public StoreBackend {
 public:
  using StoreBackend::StoreBackend;

  void set(Entries entries, StoreCall& call) override {
    transact(Access::kWrite, call, [&] { put(std::move(entries)); });
  }

  std::optional<Values> try_get(const Keys& keys, StoreCall& call) override {
    std::optional<Values> values;
    transact(Access::kRead, call, [&] {
      if (!holds_all(keys, call)) return;
      values.emplace().reserve(keys.size());
      for (const std::string& key : keys) values->push_back(table_.at(key));
    });
    return values;
  }

  int64_t add(const std::string& key, int64_t amount, StoreCall& call) override {
    int64_t total = amount;
    transact(Access::kWrite, call, [&] {
      if (table_.contains(key)) total = counter_plus(key, table_.at(key), amount);
      put_one(key, std::to_string(total));
    });
    return total;
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired, StoreCall& call) override {
    std::string current;
    transact(Access::kWrite, call, [&] {
      const auto found = table_.find(key);
      const bool matches = found != table_.end() ? found->second == expected : expected.empty();
      current = matches ? desired : found != table_.end() ? found->second : expected;
      if (matches) put_one(key, desired);
    });
    return current;
  }

  void append(const std::string& key, const std::string& value, StoreCall& call) override {
    transact(Access::kWrite, call,
             [&] { put_one(key, table_.contains(key) ? table_.at(key) + value : value); });
  }

  bool check(const Keys& keys, StoreCall& call) override {
    bool all_exist = false;
    transact(Access::kRead, call, [&] { all_exist = holds_all(keys, call); });
    return all_exist;
  }

  bool erase(const std::string& key, StoreCall& call) override {
    bool existed = false;
    transact(Access::kWrite, call, [&] {
      existed = table_.contains(key);
      if (existed) remove(key);
    });
    return existed;
  }

  int64_t count(const std::string& prefix, StoreCall& call) override {
    int64_t total = 0;
    transact(Access::kRead, call, [&] {
      const auto is_counted = [&](const auto& entry) { return entry.first.starts_with(prefix); };
      total = prefix.empty() ? std::ssize(table_) : std::ranges::count_if(table_, is_counted);
    });
    return total;
  }

 protected:
  enum class Access : uint8_t { kRead, kWrite };

  // Runs `body` while `table_` is up to date and nobody else can change it.
  virtual void transact(Access access, StoreCall& call, const std::function<void()>& body) = 0;
  // These run inside a writing transaction.
  virtual void put(Entries entries) = 0;
  virtual void remove(const std::string& key) = 0;

  void put_one(const std::string& key, std::string value) {
    Entries entries;
    entries.emplace_back(key, std::move(value));
    put(std::move(entries));
  }

  // Starting at the key that was missing keeps a wait linear, however often it looks.
  bool holds_all(const Keys& keys, StoreCall& call) const {
    for (size_t left = keys.size(); left > 0; --left, ++call.last_missing) {
      if (!table_.contains(keys[call.last_missing % keys.size()])) return false;
    }
    return true;
  }

  std::unordered_map<std::string, std::string> table_;
};

}  // namespace ddpffi
