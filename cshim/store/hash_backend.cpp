// The hash store, whose keys only this process sees.
#include <condition_variable>

#include "store/store.h"
#include "store/table_backend.h"

namespace ddpffi {
namespace {

class HashBackend final : public TableBackend {
 public:
  using TableBackend::TableBackend;

  void sleep(const Keys& keys, StoreCall& call) override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, call.next_sleep(), [&] { return holds_all(keys, call); });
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
