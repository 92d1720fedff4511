#include "abi/boundary.h"
#include "elastic/membership.h"
#include "group/create.h"
#include "monitor/json.h"

using namespace ddpffi;
using namespace ddpffi::abi;

namespace {

GroupOptions check_or_decline(const DdpGroupOptions& given,
                              const std::function<RendezvousPoint(Millis)>& find_rendezvous) {
  try {
    return check_options(given);
  } catch (const Error& error) {
    const bool tells_peers = given.join_stock == 0 && error.code() != DDP_ERROR_INTERRUPTED;
    if (tells_peers) decline_group(find_rendezvous, error.what());
    throw;
  }
}

// With `backend` null, the options choose.
DdpError* new_group(const char* backend, DdpStore* store, int64_t rank, int64_t size,
                    const DdpGroupOptions* options, DdpGroup** group) {
  return returning(group, "group", [&] {
    DdpGroupOptions given = read_options(options);
    if (backend != nullptr) given.backend = backend;
    RendezvousPoint point{lookup(store), rank, size};
    const GroupOptions checked = check_or_decline(given, [&](Millis) { return point; });
    return new_handle<DdpGroup>(form_group(point.store, rank, size, checked));
  });
}

template <class Form>
DdpError* new_subgroup(DdpGroup* parent, const DdpGroupOptions* options, DdpGroup** group,
                       const Form& form) {
  return guard([&] {
    const auto whole = lookup(parent);
    const GroupOptions checked = whole->or_refuse([&] {
      required(group, "group");
      const DdpGroupOptions given = read_options(options);
      require(given.join_stock == 0, "a subgroup cannot join stock ranks");
      return check_options(given, whole->options());
    });
    auto part = form(*whole, checked);
    *group = part ? new_handle<DdpGroup>(std::move(part)) : nullptr;
  });
}

DdpError* free_group(DdpGroup* group, Closing how) {
  return guard([&] {
    if (const auto error = take(group)->remove_owner(how)) throw Error(*error);
  });
}

}  // namespace

DdpError* PG_New(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                 DdpGroup** group) {
  return new_group(nullptr, store, rank, size, options, group);
}

DdpError* PG_NewGloo(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                     DdpGroup** group) {
  return new_group("gloo", store, rank, size, options, group);
}

DdpError* PG_NewShm(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                    DdpGroup** group) {
  return new_group("shm", store, rank, size, options, group);
}

DdpError* PG_NewNCCL(DdpStore* store, int64_t rank, int64_t size, const DdpGroupOptions* options,
                     DdpGroup** group) {
  return new_group("nccl", store, rank, size, options, group);
}

DdpError* PG_NewFromEnv(const DdpGroupOptions* options, DdpGroup** group) {
  return PG_NewFromURL("env://", -1, -1, options, group);
}

DdpError* PG_NewFromURL(const char* url, int64_t rank, int64_t size, const DdpGroupOptions* options,
                        DdpGroup** group) {
  return returning(group, "group", [&] {
    const std::string place = text(url, "url");
    const GroupOptions checked = check_or_decline(read_options(options), [&](Millis timeout) {
      return open_rendezvous_point(place, rank, size, timeout, false);
    });
    return new_handle<DdpGroup>(form_group_at(place, rank, size, checked));
  });
}

DdpError* PG_NewSplit(DdpGroup* parent, int64_t color, int64_t key, const DdpGroupOptions* options,
                      DdpGroup** group) {
  return new_subgroup(parent, options, group, [&](Group& whole, const GroupOptions& checked) {
    return split_group(whole, color, key, checked);
  });
}

DdpError* PG_NewSubgroup(DdpGroup* parent, const int64_t* ranks, int64_t count,
                         const DdpGroupOptions* options, DdpGroup** group) {
  return new_subgroup(parent, options, group, [&](Group& whole, const GroupOptions& checked) {
    const auto members = whole.or_refuse([&] { return list(ranks, count, "ranks"); });
    return form_subgroup(whole, Ranks(members.begin(), members.end()), checked);
  });
}

DdpError* PG_NewShrunk(DdpGroup* parent, int64_t timeout_ms, DdpGroup** group) {
  return returning(group, "group", [&] {
    const auto old = lookup(parent);
    return new_handle<DdpGroup>(
        shrink_group(*old, timeout_or(timeout_ms, default_timeout(old->options()))));
  });
}

DdpError* PG_NewGrown(DdpGroup* parent, DdpStore* store, DdpGroup** group) {
  return guard([&] {
    const auto old = lookup(parent);
    const auto place = old->or_refuse([&] {
      required(group, "group");
      return lookup(store);
    });
    auto grown = grow_group(*old, *place);
    *group = grown ? new_handle<DdpGroup>(std::move(grown)) : nullptr;
  });
}

DdpError* PG_NewJoined(DdpStore* store, const DdpGroupOptions* options, DdpGroup** group) {
  return returning(group, "group", [&] {
    return new_handle<DdpGroup>(join_group(*lookup(store), check_options(read_options(options))));
  });
}

DdpError* PG_lost_ranks(DdpGroup* group, const int64_t** ranks, int64_t* count) {
  return guard([&] {
    const auto found = lookup_constants(group);
    const Ranks& lost = found->team().peer_table().lost_ranks();
    required(ranks, "ranks");
    required(count, "count") = std::ssize(lost);
    *ranks = lost.data();
  });
}

DdpError* PG_has_failed(DdpGroup* group, int32_t* has_failed) {
  return guard([&] {
    const auto found = lookup(group);
    const Health& health = found->team().health();
    required(has_failed, "has_failed") = health.failure() || health.gone().any_lost() ? 1 : 0;
  });
}

DdpError* PG_Free(DdpGroup* group) { return free_group(group, Closing::kClean); }

DdpError* PG_FreeAfterError(DdpGroup* group) { return free_group(group, Closing::kOnError); }

DdpError* PG_FreeInFinalizer(DdpGroup* group) {
  return guard([&] { report_at_exit(take(group)->remove_owner(Closing::kClean)); });
}

DdpError* PG_abort(DdpGroup* group) {
  return guard([&] { lookup(group)->abort(); });
}

DdpError* PG_rank(DdpGroup* group, int64_t* rank) {
  return guard([&] { required(rank, "rank") = lookup_constants(group)->rank(); });
}

DdpError* PG_size(DdpGroup* group, int64_t* size) {
  return guard([&] { required(size, "size") = lookup_constants(group)->size(); });
}

DdpError* PG_local_rank(DdpGroup* group, int64_t* rank) {
  return guard([&] {
    const auto found = lookup_constants(group);
    const Ranks& host = found->own_host();
    required(rank, "rank") = std::ranges::find(host, found->rank()) - host.begin();
  });
}

DdpError* PG_local_size(DdpGroup* group, int64_t* size) {
  return guard([&] { required(size, "size") = std::ssize(lookup_constants(group)->own_host()); });
}

DdpError* PG_backend(DdpGroup* group, const char** backend) {
  return guard([&] { required(backend, "backend") = lookup_constants(group)->backend(); });
}

DdpError* PG_id(DdpGroup* group, int64_t* id) {
  return guard([&] {
    required(id, "id") =
        static_cast<int64_t>(lookup_constants(group)->team().peer_table().unique_id() >> 1);
  });
}

DdpError* PG_global_rank(DdpGroup* group, int64_t rank, int64_t* global_rank) {
  return guard([&] {
    const auto found = lookup_constants(group);
    require(rank >= 0 && rank < found->size(), "the rank must be from 0 to ", found->size() - 1,
            ", but is ", rank);
    required(global_rank, "global_rank") = found->global_ranks()[rank];
  });
}

DdpError* PG_stats(DdpGroup* group, DdpBytes** json) {
  return guard([&] {
    const auto found = lookup(group);
    DdpBytes*& result = required(json, "json");
    const Json stats = found->team().peer_table().call_log().stats();
    result = new_handle<DdpBytes>(std::make_shared<std::string>(stats.text()));
  });
}

DdpError* PG_refuse(DdpGroup* group, const char* reason) {
  return guard([&] { lookup(group)->refuse(text(reason, "reason")); });
}
