#include "plugins/torch/backend/c10d_store.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "net/foreign_sockets.h"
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
    prepare_stock_add(key, amount, call);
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

  Route route(StoreCall& call) override {
    const c10d::TCPStore* tcp = tcp_store();
    if (tcp == nullptr) return {};
    std::string problem;
    const auto addresses = resolve(tcp->getHost(), tcp->getPort(), call.gives_up(), problem);
    const std::optional<Route> in_use = find_connection_to(addresses);
    return in_use ? *in_use : route_toward(addresses);
  }

  std::optional<int64_t> port() override {
    const c10d::TCPStore* tcp = tcp_store();
    return tcp == nullptr ? std::nullopt : std::optional<int64_t>(tcp->getPort());
  }

  bool is_served_here() override {
    const std::optional<int64_t> number = port();
    return number && listens_on(*number);
  }

  std::string compare_set_note(const std::string& key, const std::string& expected,
                               const std::string& desired, StoreCall& /*call*/) override {
    c10d::TCPStore* tcp = tcp_store();
    if (tcp == nullptr) return expected;
    return translating_errors(
        [&] { return to_text(tcp->compareSet(key, to_bytes(expected), to_bytes(desired))); });
  }

 private:
  // Null if the store is of another kind. `store_` keeps it alive.
  c10d::TCPStore* tcp_store() const {
    auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store_.get());
    return dynamic_cast<c10d::TCPStore*>(
        prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore().get() : store_.get());
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string absent_ = random_token();
};

}  // namespace

std::shared_ptr<Store> from_c10d_store(c10::intrusive_ptr<c10d::Store> store) {
  require(store != nullptr, "torch.distributed gave no store");
  return make_store<FromC10d>(std::move(store));
}

}  // namespace ddpffi
