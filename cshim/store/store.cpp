#include "store/store.h"

#include "store/wire.h"

namespace ddpffi {
namespace {

void require_count_fits(size_t count) {
  require(count <= kMaxKeysPerCall, "a store call takes at most ", kMaxKeysPerCall,
          " keys, but this one has ", count);
}

}  // namespace

void require_value_fits(size_t size) {
  require(size <= kMaxValueBytes, "a store takes values of at most ", kMaxValueBytes,
          " bytes (8 MiB), but this one has ", size);
}

Store Store::with_prefix(const std::string& prefix) const {
  Store child(backend_);
  child.prefix_ = full_key(prefix + "/");
  child.own_timeout_ = own_timeout_;
  return child;
}

Store Store::with_timeout(Millis timeout) const {
  Store view = *this;
  view.own_timeout_ = timeout;
  return view;
}

Store Store::until_closed() const {
  Store view = *this;
  view.ends_at_close_ = true;
  return view;
}

StoreCall Store::begin_call() const {
  if (backend_->generation != fork_generation()) {
    fail(DDP_ERROR_CLOSED, "the store belongs to the process that this one was forked from");
  }
  if (ends_at_close_ && *closed_) fail(DDP_ERROR_CLOSED, "the store was closed during the call");
  return StoreCall(timeout(), ends_at_close_ ? closed_.get() : nullptr);
}

std::string Store::full_key(std::string key) const {
  require(prefix_.size() + key.size() <= kMaxKeyBytes, "a store takes keys of at most ",
          kMaxKeyBytes, " bytes, prefixes included, but this one has ",
          prefix_.size() + key.size());
  if (!prefix_.empty()) key.insert(0, prefix_);
  return key;
}

Keys Store::full_keys(Keys keys) const {
  require_count_fits(keys.size());
  for (std::string& key : keys) key = full_key(std::move(key));
  return keys;
}

void Store::sleep_for_keys(const Keys& full, StoreCall& call) const {
  call.poll_failures();
  if (!call.expired()) return backend_->sleep(full, call);

  // Halving finds the first missing key in a few queries, however many keys there are.
  auto first = full.begin();
  for (auto end = full.end(); end - first > 1;) {
    const auto middle = first + (end - first) / 2;
    (backend_->check(Keys(first, middle), call) ? first : end) = middle;
  }
  fail(DDP_ERROR_TIMEOUT, "timed out after ", describe(call.timeout()),
       " waiting for the store's key ", quote(*first), backend_->explain_timeout(call));
}

void Store::set(const std::string& key, std::string value) const {
  Entries entries;
  entries.emplace_back(key, std::move(value));
  multi_set(std::move(entries));
}

void Store::multi_set(Entries entries) const {
  require_count_fits(entries.size());
  for (auto& [key, value] : entries) {
    key = full_key(std::move(key));
    require_value_fits(value.size());
  }
  StoreCall call = begin_call();
  backend_->set(std::move(entries), call);
}

std::optional<std::string> Store::try_get(const std::string& key) const {
  std::optional<Values> values = try_multi_get({key});
  if (!values) return std::nullopt;
  return std::move(values->front());
}

std::optional<Values> Store::try_multi_get(const Keys& keys) const {
  StoreCall call = begin_call();
  return backend_->try_get(full_keys(keys), call);
}

Values Store::multi_get(Keys keys) const {
  const Keys full = full_keys(std::move(keys));
  StoreCall call = begin_call();
  if (full.empty()) return {};
  while (true) {
    if (std::optional<Values> values = backend_->try_get(full, call)) return std::move(*values);
    sleep_for_keys(full, call);
  }
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  StoreCall call = begin_call();
  return backend_->add(full_key(key), amount, call);
}

std::string Store::compare_set(const std::string& key, const std::string& expected,
                               const std::string& desired) const {
  require_value_fits(expected.size());
  require_value_fits(desired.size());
  StoreCall call = begin_call();
  return backend_->compare_set(full_key(key), expected, desired, call);
}

void Store::append(const std::string& key, const std::string& value) const {
  require_value_fits(value.size());
  StoreCall call = begin_call();
  backend_->append(full_key(key), value, call);
}

void Store::wait(Keys keys) const {
  const Keys full = full_keys(std::move(keys));
  StoreCall call = begin_call();
  while (!full.empty() && !backend_->check(full, call)) sleep_for_keys(full, call);
}

bool Store::check(Keys keys) const {
  StoreCall call = begin_call();
  return keys.empty() || backend_->check(full_keys(std::move(keys)), call);
}

bool Store::delete_key(const std::string& key) const {
  StoreCall call = begin_call();
  return backend_->erase(full_key(key), call);
}

int64_t Store::num_keys() const {
  StoreCall call = begin_call();
  return backend_->count(prefix_, call);
}

void Store::reconnect() const {
  StoreCall call = begin_call();
  backend_->reconnect(call);
}

Route Store::route() const {
  StoreCall call = begin_call();
  return backend_->route(call);
}

std::string Store::note(std::string_view key) const {
  StoreCall call = begin_call();
  return backend_->note(key, call);
}

std::string Store::explain_timeout() const {
  StoreCall call = begin_call();
  return backend_->explain_timeout(call);
}

void Store::claim_for(const std::string& job) const {
  StoreCall call = begin_call();
  backend_->compare_set_note(std::string(wire::kJobNote), "", prefix_ + '\0' + job, call);
}

std::optional<std::string> Store::claimant() const {
  const std::string claim = note(wire::kJobNote);
  if (!claim.starts_with(prefix_ + '\0')) return std::nullopt;
  return claim.substr(prefix_.size() + 1);
}

}  // namespace ddpffi
