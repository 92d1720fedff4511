#include "group/formation.h"

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "base/lookout.h"
#include "base/wire.h"
#include "control/connect.h"
#include "control/fault_report.h"
#include "gpu/devices.h"
#include "group/open_groups.h"
#include "group/stock.h"
#include "transport/two_level/two_level.h"

namespace ddpffi {
namespace {

// Every rank reads a card from every other when they meet.
constexpr int64_t kMostRanks = 1 << 14;

std::unique_ptr<Transport> choose_transport(const Team& team, const GroupOptions& options,
                                            Watch& watch) {
  const auto hosts = std::ssize(team.hosts());
  if (options.backend != "gloo") {
    Text why_not;
    if (hosts == 1) {
      if (auto engine = ShmEngine::create(team, watch, why_not)) return engine;
    }
    if (options.backend == "shm") {
      if (hosts > 1) why_not = team.roster().topology().why_apart(team.global_ranks());
      fail(DDP_ERROR_UNSUPPORTED, "the shm backend cannot be used: ", why_not);
    }
    if (hosts > 1 && hosts < team.size()) {
      if (auto two_levels = TwoLevelTransport::create(team, watch)) return two_levels;
    }
  }
  return std::make_unique<NetworkTransport>(team, watch, options.check);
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
                               const Store* stock_store = nullptr) {
  // Outlasts a failure, since closing it would tell the peers that we left in good order.
  std::shared_ptr<Group> group;
  form_into(group, team, options, options.timeout, stock_store);
  report_membership();
  return group;
}

// Torch gives the groups that ranks ask for at one point one place in the store, whatever lists
// they gave. Every rank reads every other's terms, so a long list is cut short.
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

// `choose_members` gives this rank's fellow members in order, or none.
std::shared_ptr<Group> form_among(Group& parent, const std::string& description,
                                  const GroupOptions& options,
                                  const std::function<Ranks(Watch&)>& choose_members) {
  Ranks members;
  std::shared_ptr<Roster> roster;
  try {
    parent.run_custom("forming a subgroup", description, [&](Transport&, Call& call) {
      members = choose_members(call.watch);
      roster = parent.team().roster().make_subgroup(members);
      // A rank drops the messages of a group that it does not know yet. After two rounds, all know
      // it, and knew it before any could give up.
      for (int round = 0; round < 2; ++round) agree(parent.team(), call.watch, call.signature);
    });
  } catch (const Error& error) {
    if (roster) roster->fail(Error(DDP_ERROR_INTERNAL, error.what()));
    throw;
  }
  if (!roster) return nullptr;
  try {
    return form_on(Team(roster), options);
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
               Millis timeout, const Store* stock_store) {
  Watch watch(team, kForming, timeout);
  try {
    if (stock_store != nullptr) {
      group = register_open_group(
          std::make_shared<Group>(join_stock_ranks(team, watch, *stock_store), options));
    } else {
      await_links(team, watch);
      group = register_open_group(
          std::make_shared<Group>(choose_transport(team, options, watch), options));
      // Nobody sends to a rank that is not listening yet, or leaves one that still needs the store.
      require_enough_gpus(team, gpu_choices(options), watch);
    }
  } catch (...) {
    throw team.roster().fail(current_error().during(kForming));
  }
  team.roster().end_call();
}

GroupOptions check_options(const DdpGroupOptions& given, const GroupOptions& defaults) {
  GroupOptions options = defaults;
  options.timeout = timeout_or(given.timeout_ms, defaults.timeout);
  warn_after();  // Refuses a bad value while the peers can still be told.
  options.check = defaults.check && given.skip_check == 0;
  options.join_stock = given.join_stock != 0;
  options.skip_nccl = defaults.skip_nccl || given.skip_nccl != 0;
  if (given.backend != nullptr && *given.backend != '\0') {
    options.backend = given.backend;
    for (char& letter : options.backend) letter = static_cast<char>(std::tolower(letter & 0xff));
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
  if (backend == "gloo" || options.join_stock) require_gloo("the gloo backend");
  if (backend == "nccl") require_gpu("the nccl backend");
  if (options.cuda_device) require_gpu("a group that is bound to a GPU", options.cuda_device);
  return options;
}

std::shared_ptr<Group> form_group(const std::shared_ptr<Store>& store, int64_t rank, int64_t size,
                                  const GroupOptions& options, const Ranks& job_ranks) {
  require(size >= 1 && size <= kMostRanks, "a group's size must be from 1 to ", kMostRanks,
          ", but is ", size);
  require(rank >= 0 && rank < size, "the rank must be from 0 to ", size - 1, ", but is ", rank);
  const Store view = store->with_timeout(options.timeout);
  if (options.join_stock) {
    return form_on(Team(std::make_shared<Roster>(nullptr, 0, all_ranks(size), rank)), options,
                   &view);
  }
  const std::string terms =
      concat(size, " ranks, ", describe_members(job_ranks), terms_of(options));
  // Once they have met, their roster reports any failure.
  const auto meet = [&] {
    try {
      return connect_ranks(view, rank, size, terms, options.timeout);
    } catch (const Error& error) {
      report_meeting_failure(error, rank, size, job_ranks);
      throw;
    }
  };
  return form_on(meet(), options);
}

std::shared_ptr<Group> form_group_at(const std::string& url, int64_t rank, int64_t size,
                                     const GroupOptions& options) {
  const MeetingPoint point =
      open_meeting_point(url, rank, size, options.timeout, options.join_stock);
  return form_group(point.store, point.rank, point.size, options);
}

void decline_group(const std::function<MeetingPoint(Millis)>& find_meeting,
                   const std::string& reason) {
  // Long enough for ranks that were started together, and short for an error message.
  constexpr Millis kPatience{2000};
  try {
    const auto [store, rank, size] = find_meeting(kPatience);
    if (size < 2 || size > kMostRanks || rank < 0 || rank >= size) return;
    decline_meeting(*store, rank, size, reason, kPatience);
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

std::shared_ptr<Group> split_group(Group& parent, int64_t color, int64_t key,
                                   const GroupOptions& options) {
  const auto choose_members = [&](Watch& watch) {
    const auto choices =
        parent.team().all_gather(Writer().number(color).number(key).bytes(), watch);
    std::set<std::pair<int64_t, int64_t>> by_key;
    for (int64_t rank = 0; rank < parent.size() && color >= 0; ++rank) {
      Reader choice(choices[rank]);
      if (choice.number() == color) by_key.emplace(choice.number(), rank);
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
  try {
    require(!ranks.empty(), "a subgroup needs at least one rank");
    std::set<int64_t> seen;
    for (const int64_t rank : ranks) {
      require(rank >= 0 && rank < parent.size(), "a subgroup's ranks must be from 0 to ",
              parent.size() - 1, ", but one is ", rank);
      require(seen.insert(rank).second, "rank ", rank, " stands twice in the subgroup");
      listed += concat(listed.empty() ? "" : ", ", rank);
    }
  } catch (const Error& error) {
    parent.refuse(error.what());
    throw;
  }
  return form_among(parent, concat("new_group([", listed, "], ", terms_of(options), ')'), options,
                    [&](Watch&) { return ranks; });
}

}  // namespace ddpffi
