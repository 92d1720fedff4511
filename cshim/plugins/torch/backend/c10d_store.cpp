#include "plugins/torch/backend/c10d_store.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "net/host.h"
#include "store/backend.h"

namespace ddpffi {
namespace {

using StoredValue = std::vector<uint8_t>;

StoredValue to_bytes(const std::string& text) { return {text.begin(), text.end()}; }
std::string to_text(const StoredValue& bytes) { return {bytes.begin(), bytes.end()}; }

Millis from_c10d_timeout(Millis timeout) {
  return timeout == c10d::Store::kNoTimeout ? kForever : std::min(timeout, kForever);
}

template <class Body>
auto translating_errors(const Body& body) {
  try {
    return body();
  } catch (const c10::DistNetworkError&) {
    fail(DDP_ERROR_PEER_LOST, "lost torch.distributed's store: ", current_error().what());
  }
}

class FromC10d final : public StoreBackend {
 public:
  explicit FromC10d(c10::intrusive_ptr<c10d::Store> store)
      : StoreBackend(from_c10d_timeout(store->getTimeout())), store_(std::move(store)) {}

  void set(Entries entries, StoreCall& /*call*/) override {
    translating_errors([&] {
      for (const auto& [key, value] : entries) store_->set(key, to_bytes(value));
    });
  }

  // get() would wait for a key that was deleted after the check. Comparing with a value that no
  // key holds reads at once, and gives that value back for a missing key.
  std::optional<Values> try_get(const Keys& keys, StoreCall& call) override {
    if (!check(keys, call)) return std::nullopt;
    Values values;
    for (const std::string& key : keys) {
      values.push_back(compare_set(key, absent_, absent_, call));
      if (values.back() == absent_) return std::nullopt;
    }
    return values;
  }

  int64_t add(const std::string& key, int64_t amount, StoreCall& call) override {
    if (const auto values = try_get({key}, call)) counter_plus(key, values->front(), amount);
    return translating_errors([&] { return store_->add(key, amount); });
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired, StoreCall& /*call*/) override {
    return translating_errors(
        [&] { return to_text(store_->compareSet(key, to_bytes(expected), to_bytes(desired))); });
  }

  void append(const std::string& key, const std::string& value, StoreCall& /*call*/) override {
    translating_errors([&] { store_->append(key, to_bytes(value)); });
  }

  bool check(const Keys& keys, StoreCall& /*call*/) override {
    return translating_errors([&] { return store_->check(keys); });
  }

  // c10d's FileStore says that it deleted a key whether or not there was one.
  bool erase(const std::string& key, StoreCall& call) override {
    return check({key}, call) && translating_errors([&] { return store_->deleteKey(key); });
  }

  int64_t count(const std::string& prefix, StoreCall& /*call*/) override {
    if (!prefix.empty()) fail(DDP_ERROR_UNSUPPORTED, "c10d's stores do not count keys by prefix");
    return translating_errors([&] { return store_->getNumKeys(); });
  }

  // c10d does not expose its socket, so this resolves the server's name.
  std::optional<std::string> local_address(StoreCall& call) override {
    c10::intrusive_ptr<c10d::Store> root = store_;
    if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(root.get())) {
      root = prefixed->getUnderlyingNonPrefixStore();
    }
    const auto* tcp = dynamic_cast<c10d::TCPStore*>(root.get());
    if (tcp == nullptr) return std::nullopt;
    std::string problem;
    return source_host_toward(resolve(tcp->getHost(), tcp->getPort(), call.gives_up(), problem));
  }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string absent_ = random_token();
};

}  // namespace

std::shared_ptr<Store> from_c10d_store(c10::intrusive_ptr<c10d::Store> store) {
  require(store != nullptr, "torch.distributed gave no store");
  return make_store<FromC10d>(std::move(store));
}

}  // namespace ddpffi
