#include "store/store.h"

#include "abi/boundary.h"
#include "store/environment.h"
#include "store/tcp_store.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

// Store_Free ends the calls made through this, and not those of a group that keeps the store.
Store use(DdpStore* store) { return lookup(store)->until_closed(); }

std::string key_of(const char* key) { return text(key, "key"); }

Keys keys_of(const char* const* keys, int64_t count) {
  const auto given = list(keys, count, "keys");
  Keys all;
  all.reserve(std::min(given.size(), kMaxKeysPerCall));
  for (const char* key : given) all.push_back(key_of(key));
  return all;
}

std::string value_of(const void* data, int64_t size, const char* name) {
  require(size >= 0, "the size of ", name, " cannot be negative, but is ", size);
  require(data != nullptr || size == 0, name, " is NULL");
  require_value_fits(size);
  return size == 0 ? std::string() : std::string(static_cast<const char*>(data), size);
}

DdpBytes* new_bytes(std::string value) {
  return new_handle<DdpBytes>(std::make_shared<std::string>(std::move(value)));
}

Millis timeout_of(const DdpStoreOptions* options) {
  return timeout_or(read_options(options).timeout_ms, kDefaultTimeout);
}

}  // namespace

DdpError* Store_NewTCP(const char* host, int64_t port, const DdpStoreOptions* options,
                       DdpStore** store) {
  return returning(store, "store", [&] {
    const DdpStoreOptions given = read_options(options);
    require(given.world_size >= 0, "world_size cannot be negative, but is ", given.world_size);
    TcpOptions server;
    server.host = text(host, "host");
    server.port = port;
    server.timeout = timeout_of(options);
    server.is_worker = given.world_size > 0;
    if (given.is_master != 0) {
      server.tenancy = tcp::Tenancy::kExclusive;
      if (given.bind_address != nullptr) server.bind_address = given.bind_address;
      if (given.wait_for_workers != 0) server.awaited_stores = given.world_size;
    }
    return new_handle<DdpStore>(open_tcp_store(std::move(server)));
  });
}

DdpError* Store_NewFile(const char* path, int64_t world_size, const DdpStoreOptions* options,
                        DdpStore** store) {
  return returning(store, "store", [&] {
    return new_handle<DdpStore>(
        open_file_store(text(path, "path"), world_size, timeout_of(options)));
  });
}

DdpError* Store_NewFromURL(const char* url, int64_t* rank, int64_t* size,
                           const DdpStoreOptions* options, DdpStore** store) {
  return guard([&] {
    DdpStore*& result = required(store, "store");
    const RendezvousPoint point =
        open_rendezvous_point(text(url, "url"), required(rank, "rank"), required(size, "size"),
                              timeout_of(options), false);
    result = new_handle<DdpStore>(point.store);
    *rank = point.rank;
    *size = point.size;
  });
}

DdpError* Store_NewHash(const DdpStoreOptions* options, DdpStore** store) {
  return returning(store, "store",
                   [&] { return new_handle<DdpStore>(open_hash_store(timeout_of(options))); });
}

DdpError* Store_NewPrefix(const char* prefix, DdpStore* parent, DdpStore** store) {
  return returning(store, "store", [&] {
    return new_handle<DdpStore>(
        std::make_shared<Store>(lookup(parent)->with_prefix(text(prefix, "prefix"))));
  });
}

DdpError* Store_Free(DdpStore* store) {
  return guard([&] { take(store)->close(); });
}

DdpError* Store_set(DdpStore* store, const char* key, const void* value, int64_t size) {
  return guard([&] { use(store).set(key_of(key), value_of(value, size, "value")); });
}

DdpError* Store_get(DdpStore* store, const char* key, DdpBytes** value) {
  return returning(value, "value", [&] { return new_bytes(use(store).get(key_of(key))); });
}

DdpError* Store_add(DdpStore* store, const char* key, int64_t amount, int64_t* total) {
  return returning(total, "total", [&] { return use(store).add(key_of(key), amount); });
}

DdpError* Store_compare_set(DdpStore* store, const char* key, const void* expected,
                            int64_t expected_size, const void* desired, int64_t desired_size,
                            DdpBytes** current) {
  return returning(current, "current", [&] {
    return new_bytes(use(store).compare_set(key_of(key),
                                            value_of(expected, expected_size, "expected"),
                                            value_of(desired, desired_size, "desired")));
  });
}

DdpError* Store_append(DdpStore* store, const char* key, const void* value, int64_t size) {
  return guard([&] { use(store).append(key_of(key), value_of(value, size, "value")); });
}

DdpError* Store_wait(DdpStore* store, const char* const* keys, int64_t count, int64_t timeout_ms) {
  return guard([&] {
    const Store used = use(store);
    used.with_timeout(timeout_or(timeout_ms, used.timeout())).wait(keys_of(keys, count));
  });
}

DdpError* Store_check(DdpStore* store, const char* const* keys, int64_t count, int32_t* all_exist) {
  return returning(all_exist, "all_exist",
                   [&] { return use(store).check(keys_of(keys, count)) ? 1 : 0; });
}

DdpError* Store_delete_key(DdpStore* store, const char* key, int32_t* existed) {
  return returning(existed, "existed", [&] { return use(store).delete_key(key_of(key)) ? 1 : 0; });
}

DdpError* Store_num_keys(DdpStore* store, int64_t* count) {
  return returning(count, "count", [&] { return use(store).num_keys(); });
}

DdpError* Store_multi_get(DdpStore* store, const char* const* keys, int64_t count,
                          DdpBytes** values) {
  return guard([&] {
    const std::span<DdpBytes*> results = list(values, count, "values");
    Values found = use(store).multi_get(keys_of(keys, count));
    for (size_t i = 0; i < results.size(); ++i) results[i] = new_bytes(std::move(found[i]));
  });
}

DdpError* Store_multi_set(DdpStore* store, const char* const* keys, const DdpSlice* values,
                          int64_t count) {
  return guard([&] {
    const Keys names = keys_of(keys, count);
    Entries entries;
    for (const DdpSlice& value : list(values, count, "values")) {
      entries.emplace_back(names[entries.size()], value_of(value.data, value.size, "a value"));
    }
    use(store).multi_set(std::move(entries));
  });
}

DdpError* Store_set_timeout(DdpStore* store, int64_t timeout_ms) {
  return guard([&] { use(store).set_timeout(timeout_or(timeout_ms, kDefaultTimeout)); });
}

DdpError* Store_timeout(DdpStore* store, int64_t* timeout_ms) {
  return returning(timeout_ms, "timeout_ms", [&] { return use(store).timeout().count(); });
}

DdpError* Store_port(DdpStore* store, int64_t* port) {
  return returning(port, "port", [&] {
    const std::optional<int64_t> found = use(store).port();
    if (!found) fail(DDP_ERROR_UNSUPPORTED, "only a TCP store has a port");
    return *found;
  });
}
