// A store whose keys are all at hand in this process: the hash store, and the file store's copy.
#pragma once

#include <functional>
#include <map>

#include "store/backend.h"

namespace ddpffi {

class TableBackend : public StoreBackend {
 public:
  using StoreBackend::StoreBackend;

  void set(Entries entries, StoreCall& call) override;
  std::optional<Values> try_get(const Keys& keys, StoreCall& call) override;
  int64_t add(const std::string& key, int64_t amount, StoreCall& call) override;
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired, StoreCall& call) override;
  void append(const std::string& key, const std::string& value, StoreCall& call) override;
  bool check(const Keys& keys, StoreCall& call) override;
  bool erase(const std::string& key, StoreCall& call) override;
  int64_t count(const std::string& prefix, StoreCall& call) override;

 protected:
  enum class Access : uint8_t { kRead, kWrite };

  // Runs `body` while `table_` is up to date and nobody else can change it.
  virtual void transact(Access access, StoreCall& call, const std::function<void()>& body) = 0;
  // These run inside a writing transaction.
  virtual void put(Entries entries) = 0;
  virtual void remove(const std::string& key) = 0;

  bool holds_all(const Keys& keys) const;

  std::map<std::string, std::string> table_;
};

}  // namespace ddpffi
