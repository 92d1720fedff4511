#include "store/table_backend.h"

#include <algorithm>
#include <condition_variable>

namespace ddpffi {

bool TableBackend::holds_all(const Keys& keys) const {
  return std::ranges::all_of(keys, [&](const std::string& key) { return table_.contains(key); });
}

void TableBackend::set(Entries entries, StoreCall& call) {
  transact(Access::kWrite, call, [&] { put(std::move(entries)); });
}

std::optional<Values> TableBackend::try_get(const Keys& keys, StoreCall& call) {
  std::optional<Values> values;
  transact(Access::kRead, call, [&] {
    if (!holds_all(keys)) return;
    values.emplace();
    for (const std::string& key : keys) values->push_back(table_.at(key));
  });
  return values;
}

int64_t TableBackend::add(const std::string& key, int64_t amount, StoreCall& call) {
  int64_t total = amount;
  transact(Access::kWrite, call, [&] {
    if (table_.contains(key)) total = counter_plus(key, table_.at(key), amount);
    put({{key, std::to_string(total)}});
  });
  return total;
}

std::string TableBackend::compare_set(const std::string& key, const std::string& expected,
                                      const std::string& desired, StoreCall& call) {
  std::string current;
  transact(Access::kWrite, call, [&] {
    if (table_.contains(key) ? table_.at(key) == expected : expected.empty()) put({{key, desired}});
    current = table_.contains(key) ? table_.at(key) : expected;
  });
  return current;
}

void TableBackend::append(const std::string& key, const std::string& value, StoreCall& call) {
  transact(Access::kWrite, call,
           [&] { put({{key, table_.contains(key) ? table_.at(key) + value : value}}); });
}

bool TableBackend::check(const Keys& keys, StoreCall& call) {
  bool all_exist = false;
  transact(Access::kRead, call, [&] { all_exist = holds_all(keys); });
  return all_exist;
}

bool TableBackend::erase(const std::string& key, StoreCall& call) {
  bool existed = false;
  transact(Access::kWrite, call, [&] {
    existed = table_.contains(key);
    if (existed) remove(key);
  });
  return existed;
}

int64_t TableBackend::count(const std::string& prefix, StoreCall& call) {
  int64_t total = 0;
  transact(Access::kRead, call, [&] {
    auto entry = table_.lower_bound(prefix);
    for (; entry != table_.end() && entry->first.starts_with(prefix); ++entry) ++total;
  });
  return total;
}

namespace {

class HashBackend final : public TableBackend {
 public:
  using TableBackend::TableBackend;

  void sleep(const Keys& keys, StoreCall& call) override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, call.next_sleep(), [&] { return holds_all(keys); });
  }

  void append(const std::string& key, const std::string& value, StoreCall& /*call*/) override {
    const std::lock_guard lock(mutex_);
    table_[key] += value;
    changed_.notify_all();
  }

 private:
  void transact(Access /*access*/, StoreCall& /*call*/,
                const std::function<void()>& body) override {
    const std::lock_guard lock(mutex_);
    body();
  }

  void put(Entries entries) override {
    for (auto& [key, value] : entries) table_[key] = std::move(value);
    changed_.notify_all();
  }

  void remove(const std::string& key) override { table_.erase(key); }

  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace

std::shared_ptr<Store> open_hash_store(Millis timeout) { return make_store<HashBackend>(timeout); }

}  // namespace ddpffi
