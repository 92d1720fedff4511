#include "group/create.h"

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "bootstrap/connect.h"
#include "diagnostics/launcher_report.h"
#include "gpu/devices.h"
#include "group/open_groups.h"
#include "monitor/monitor.h"
#include "store/launchers.h"
#include "transport/hierarchical/hierarchical.h"
#include "transport/network/choice.h"
#include "transport/network/network.h"
#include "transport/shm/engine.h"

namespace ddpffi {
namespace {

// The rendezvous limits the size, since there every rank reads every other's peer info.
constexpr int64_t kMaxRanks = 1 << 14;

struct SplitChoice {
  auto fields() { return std::tie(color, key); }
  int64_t color;
  int64_t key;
};

std::unique_ptr<Transport> choose_transport(const Team& team, const GroupOptions& options,
                                            WaitContext& waiter) {
  const auto hosts = std::ssize(team.hosts());
  if (options.backend != "gloo") {
    Text why_not;
    if (hosts == 1) {
      if (auto engine = create_shm_transport(team, waiter, why_not)) return engine;
    }
    if (options.backend == "shm") {
      if (hosts > 1) why_not = team.peer_table().topology().why_apart(team.global_ranks());
      fail(DDP_ERROR_UNSUPPORTED, "the shm backend cannot be used: ", why_not);
    }
  }
  // Also on ranks that are not leaders, whose large messages would need it later.
  require_same_gloo(team, waiter);
  if (options.backend != "gloo" && hosts > 1 && hosts < team.size()) {
    if (auto hierarchical = create_hierarchical_transport(team, waiter)) return hierarchical;
  }
  return std::make_unique<NetworkTransport>(team, waiter, options.check);
}

// See require_enough_gpus. Empty unless the options ask for NCCL or bind it to a GPU.
std::string gpu_choices(const GroupOptions& options) {
  if (!options.uses_nccl()) return "";
  if (options.cuda_device) return cuda()->uuid(*options.cuda_device);
  std::string all;
  for (int32_t id = 0; options.backend == "nccl" && id < gpu_count(); ++id) all += cuda()->uuid(id);
  return all;
}

std::shared_ptr<Group> form_on(const Team& team, const GroupOptions& options,
                               const Store* c10d_store = nullptr) {
  // If forming fails, the group must not be destroyed until the peers have been told of the
  // failure. Closing it first would tell them that this rank left normally.
  std::shared_ptr<Group> group;
  form_into(group, team, options, options.timeout, c10d_store);
  report_membership();
  return group;
}

// Torch gives the same store prefix to the groups of one new_group call, even if the ranks gave
// different lists, so the list is among the terms. All ranks read all terms, so it is cut short.
std::string describe_members(const Ranks& job_ranks) {
  constexpr size_t kMaxShown = 16;
  if (job_ranks.empty()) return "";
  Hash hash;
  std::string listed;
  for (size_t index = 0; index < job_ranks.size(); ++index) {
    hash.add(job_ranks[index]);
    if (index < kMaxShown) listed += concat(index > 0 ? ", " : "", job_ranks[index]);
  }
  if (job_ranks.size() > kMaxShown) listed += concat(" and more, with the hash ", hash.value());
  return concat("new_group([", listed, "]), ");
}

// `choose_members` returns the parent's ranks that make up the subgroup, in order, or none.
std::shared_ptr<Group> form_among(Group& parent, const std::string& description,
                                  const GroupOptions& options,
                                  const std::function<Ranks(WaitContext&)>& choose_members) {
  Ranks members;
  std::shared_ptr<PeerTable> peer_table;
  try {
    parent.run_custom("forming a subgroup", description, [&](Transport&, Call& call) {
      members = choose_members(call.waiter);
      peer_table = parent.team().peer_table().make_subgroup(members);
      // A rank drops the messages of a subgroup that it has not made yet, even a notice of failure.
      // After two rounds, every rank has made it, and did so before any could fail it.
      for (int round = 0; round < 2; ++round) agree(parent.team(), call.waiter, call.signature);
    });
  } catch (const Error& error) {
    if (peer_table) peer_table->fail(Error(DDP_ERROR_INTERNAL, error.what()));
    throw;
  }
  if (!peer_table) return nullptr;
  try {
    return form_on(Team(peer_table), options);
  } catch (const Error& error) {
    throw error.renumbered(members);
  }
}

}  // namespace

std::string terms_of(const GroupOptions& options) {
  return concat("backend ", options.backend, options.check ? "" : ", no checks",
                options.skip_nccl ? ", no NCCL" : "");
}

void form_into(std::shared_ptr<Group>& group, const Team& team, const GroupOptions& options,
               Millis timeout, const Store* c10d_store) {
  WaitContext waiter(team, kForming, timeout);
  try {
    if (c10d_store != nullptr) {
      group = register_open_group(std::make_shared<Group>(
          torch_plugin().make_c10d_transport(team, waiter, *c10d_store), options));
    } else {
      await_links(team, waiter);
      group = register_open_group(
          std::make_shared<Group>(choose_transport(team, options, waiter), options));
      // This is also the barrier that ends forming, so every group needs it, with or without GPUs.
      // No rank returns from its all-gather until all have made their Group. Until then a rank
      // would drop messages sent to it, and may still need a store that a peer's process serves.
      require_enough_gpus(team, gpu_choices(options), waiter);
    }
  } catch (...) {
    throw team.peer_table().fail(current_error().during(kForming));
  }
  team.peer_table().end_call();
}

GroupOptions check_options(const DdpGroupOptions& given, const GroupOptions& defaults) {
  GroupOptions options = defaults;
  options.timeout = timeout_or(given.timeout_ms, defaults.timeout);
  warn_after();  // Throws for a bad setting now, while the peers can still be told.
  options.check = defaults.check && given.skip_check == 0;
  options.join_stock = given.join_stock != 0;
  options.skip_job_check = given.skip_job_check != 0;
  options.skip_nccl = defaults.skip_nccl || given.skip_nccl != 0;
  if (given.backend != nullptr && *given.backend != '\0') {
    options.backend = lower_case(given.backend);
  }
  const std::string& backend = options.backend;
  require(backend == "auto" || backend == "shm" || backend == "gloo" || backend == "nccl",
          "unknown backend '", backend, "': use auto, shm, gloo or nccl");
  require(!options.join_stock || backend == "auto" || backend == "gloo",
          "only the gloo backend can join stock ranks, not ", backend);
  require(!options.skip_nccl || backend != "nccl", "the nccl backend cannot skip NCCL");
  require(given.device_type >= 0 && given.device_type <= DDP_DEVICE_CUDA, "unknown device type ",
          given.device_type);
  if (given.device_type == DDP_DEVICE_CUDA) options.cuda_device = given.device_id;
  if (options.join_stock) load_torch_plugin("joining stock ranks");
  if (backend == "gloo" && !options.join_stock) gloo_engine("the gloo backend");
  load_plugin_if_torch_is_loaded();
  if (backend == "nccl") require_gpu("the nccl backend");
  if (options.cuda_device) require_gpu("a group that is bound to a GPU", options.cuda_device);
  return options;
}

std::shared_ptr<Group> form_group(const std::shared_ptr<Store>& store, int64_t rank, int64_t size,
                                  const GroupOptions& options, const Ranks& job_ranks) {
  require(size >= 1 && size <= kMaxRanks, "a group's size must be from 1 to ", kMaxRanks,
          ", but is ", size);
  require(rank >= 0 && rank < size, "the rank must be from 0 to ", size - 1, ", but is ", rank);
  const Store view = store->with_timeout(options.timeout);
  if (options.join_stock) {
    return form_on(team_without_links(rank, size), options, &view);
  }
  const std::string terms =
      concat(size, " ranks, ", describe_members(job_ranks), terms_of(options));
  // After the rendezvous, failures are reported through the peer table instead.
  const auto connect = [&] {
    // Only a subgroup's ranks are known to be running already.
    std::optional<ThreadWait> blocked;
    if (!job_ranks.empty()) blocked.emplace(ThreadWait::kSubgroupRendezvous, options.timeout, size);
    try {
      return connect_ranks(view, rank, size, terms, options.skip_job_check ? "" : job_identity(),
                           options.timeout);
    } catch (const Error& error) {
      report_rendezvous_failure(error, rank, size, job_ranks);
      throw;
    }
  };
  return form_on(connect(), options);
}

std::shared_ptr<Group> form_group_at(const std::string& url, int64_t rank, int64_t size,
                                     const GroupOptions& options) {
  const RendezvousPoint point =
      open_rendezvous_point(url, rank, size, options.timeout, options.join_stock);
  return form_group(point.store, point.rank, point.size, options);
}

void decline_group(const std::function<RendezvousPoint(Millis)>& find_rendezvous,
                   const std::string& reason) {
  // Long enough for ranks that were started together to arrive, without delaying the error much.
  constexpr Millis kTimeout{2000};
  try {
    const auto [store, rank, size] = find_rendezvous(kTimeout);
    if (size < 2 || size > kMaxRanks || rank < 0 || rank >= size) return;
    decline_rendezvous(*store, rank, size, reason, kTimeout);
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

std::shared_ptr<Group> split_group(Group& parent, int64_t color, int64_t key,
                                   const GroupOptions& options) {
  const SplitChoice mine{color, key};
  const auto choose_members = [&](WaitContext& waiter) {
    std::set<std::pair<int64_t, int64_t>> by_key;
    for (int64_t rank = 0; const SplitChoice& choice : parent.team().exchange(mine, waiter)) {
      if (color >= 0 && choice.color == color) by_key.emplace(choice.key, rank);
      ++rank;
    }
    Ranks members;
    for (const auto& [their_key, rank] : by_key) members.push_back(rank);
    return members;
  };
  return form_among(parent, concat("split(", terms_of(options), ')'), options, choose_members);
}

std::shared_ptr<Group> form_subgroup(Group& parent, const Ranks& ranks,
                                     const GroupOptions& options) {
  std::string listed;
  parent.or_refuse([&] {
    require(!ranks.empty(), "a subgroup needs at least one rank");
    std::set<int64_t> seen;
    for (const int64_t rank : ranks) {
      require(rank >= 0 && rank < parent.size(), "a subgroup's ranks must be from 0 to ",
              parent.size() - 1, ", but one is ", rank);
      require(seen.insert(rank).second, "rank ", rank, " is listed twice in the subgroup");
      listed += concat(listed.empty() ? "" : ", ", rank);
    }
  });
  return form_among(parent, concat("new_group([", listed, "], ", terms_of(options), ')'), options,
                    [&](WaitContext&) { return ranks; });
}

}  // namespace ddpffi
