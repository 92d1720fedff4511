#include "group/formation.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <set>

#include "base/process.h"
#include "base/wire.h"
#include "control/connect.h"
#include "control/store_meeting.h"
#include "group/stock.h"
#include "store/environment.h"
#include "transport/shm/engine.h"

namespace ddpffi {
namespace {

// Every rank holds a socket or two for every other.
constexpr int64_t kMostRanks = 1 << 14;

struct OpenGroups {
  std::vector<std::weak_ptr<Group>> all;

  void after_fork() { all.clear(); }
};

// Our threads must not be inside torch while its static objects are destroyed.
void close_open_groups() {
  const std::vector<std::weak_ptr<Group>> groups = ProcessWide<OpenGroups>::lock()->all;
  for (const auto& weak : groups) {
    if (const auto group = weak.lock()) group->close();
  }
}

std::shared_ptr<Group> close_at_exit(std::shared_ptr<Group> group) {
  [[maybe_unused]] static const int registered = std::atexit(close_open_groups);
  auto groups = ProcessWide<OpenGroups>::lock();
  std::erase_if(groups->all, [](const auto& weak) { return weak.expired(); });
  groups->all.push_back(group);
  return group;
}

std::string terms_of(const GroupOptions& options) {
  return concat("backend ", options.backend, options.check ? "" : ", no checks");
}

std::string terms_of(int64_t size, const GroupOptions& options) {
  return concat(size, " ranks, ", terms_of(options));
}

std::unique_ptr<Transport> choose_transport(const JoinedMesh& connection,
                                            const GroupOptions& options, Watch& watch) {
  if (options.backend != "gloo") {
    std::string why_not = connection.why_not_local;
    if (why_not.empty()) {
      if (auto engine = ShmEngine::create(watch, why_not)) return engine;
    }
    if (options.backend == "shm") {
      fail(DDP_ERROR_UNSUPPORTED, "the shm backend cannot be used: ", why_not);
    }
  }
  return std::make_unique<GlooTransport>(
      Gloo::connect(connection.mesh, options.timeout, connection.address, options.check),
      options.check);
}

std::shared_ptr<Group> complete(const JoinedMesh& connection, const GroupOptions& options,
                                Ranks global_ranks) {
  Watch watch(*connection.mesh, "forming the process group", options.timeout);
  std::shared_ptr<Group> group;
  try {
    group = std::make_shared<Group>(connection.mesh, choose_transport(connection, options, watch),
                                    options, connection.address, std::move(global_ranks));
    // Nobody sends to a rank that is not listening yet, or leaves one that still needs the store.
    require_enough_gpus(connection.mesh->all_gather(gpu_choices(options), watch));
  } catch (...) {
    throw connection.mesh->fail(current_error());
  }
  connection.mesh->set_global_ranks(group->global_ranks());
  return close_at_exit(group);
}

Ranks all_ranks(int64_t size) {
  Ranks ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

// Turns the ranks that a subgroup's error names into its parent's.
Error renumber(const Error& error, const Ranks& members) {
  const auto in_parent = [&](int64_t rank) {
    return rank < std::ssize(members) ? members[rank] : rank;
  };
  constexpr std::string_view kWord = "rank ";
  std::string message;
  std::string_view rest = error.what();
  for (size_t found = 0; (found = rest.find(kWord)) != std::string_view::npos;) {
    message += rest.substr(0, found + kWord.size());
    rest.remove_prefix(found + kWord.size());
    uint32_t rank = 0;
    const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), rank).ptr;
    if (end != rest.data()) message += concat(in_parent(rank));
    rest.remove_prefix(end - rest.data());
  }
  Ranks ranks = error.ranks();
  std::ranges::transform(ranks, ranks.begin(), in_parent);
  return {error.code(), message.append(rest), ranks};
}

// `choose_members` gives this rank's fellow members in order, or none.
std::shared_ptr<Group> form_among(Group& parent, const std::string& description,
                                  const GroupOptions& options,
                                  const std::function<Ranks(Watch&)>& choose_members) {
  Ranks members;
  JoinedMesh connection;
  const auto connect_members = [&](Transport&, Call& call) {
    members = choose_members(call.watch);
    const auto self = std::ranges::find(members, parent.rank());
    if (self == members.end()) return;
    // The parent fails with the first cause, and its ranks are the ones that the caller knows.
    const auto all_gather = [&](const std::string& mine) {
      try {
        return call.watch.mesh().all_gather(members, Topic::kSplit, mine, call.watch);
      } catch (...) {
        throw parent.fail(current_error());
      }
    };
    const auto blame_losses = [&] {
      const Health& health = call.watch.mesh().health();
      health.throw_if_failed();
      if (const GonePeers gone = health.gone(); gone.doom(members)) throw parent.fail(gone.blame());
    };
    const auto give_up = [&](const Error& error) {
      // A member that closed its connection has said why on the parent's links.
      if (error.code() == DDP_ERROR_PEER_LOST) {
        if (const auto cause = await_cause(call.watch.mesh().health())) return parent.fail(*cause);
      }
      return parent.fail(renumber(error, members));
    };
    Deadline deadline(options.timeout);
    connection = connect_ranks(
        {self - members.begin(), std::ssize(members), terms_of(std::ssize(members), options),
         parent.address(), all_gather, blame_losses, give_up},
        deadline);
  };
  parent.run_custom("forming a subgroup", description, connect_members);
  if (!connection.mesh) return nullptr;
  Ranks global_ranks = members;
  for (int64_t& member : global_ranks) member = parent.global_ranks()[member];
  try {
    return complete(connection, options, global_ranks);
  } catch (const Error& error) {
    throw renumber(error, members);
  }
}

}  // namespace

GroupOptions check_options(const DdpGroupOptions& given, const GroupOptions& defaults) {
  GroupOptions options = defaults;
  options.timeout = timeout_or(given.timeout_ms, defaults.timeout);
  options.check = defaults.check && given.skip_check == 0;
  options.join_stock = given.join_stock != 0;
  if (given.backend != nullptr && *given.backend != '\0') {
    options.backend = given.backend;
    for (char& letter : options.backend) letter = static_cast<char>(std::tolower(letter & 0xff));
  }
  const std::string& backend = options.backend;
  require(backend == "auto" || backend == "shm" || backend == "gloo" || backend == "nccl",
          "unknown backend '", backend, "': use auto, shm, gloo or nccl");
  require(!options.join_stock || backend == "auto" || backend == "gloo",
          "only the gloo backend can join stock ranks, not ", backend);
  require(given.device_type >= 0 && given.device_type <= DDP_DEVICE_CUDA, "unknown device type ",
          given.device_type);
  if (given.device_type == DDP_DEVICE_CUDA) options.cuda_device = given.device_id;
  if (backend == "nccl") require_gpu("the nccl backend");
  if (options.cuda_device) require_gpu("a group that is bound to a GPU", options.cuda_device);
  return options;
}

std::shared_ptr<Group> form_group(const std::shared_ptr<Store>& store, int64_t rank, int64_t size,
                                  const GroupOptions& options) {
  require(size >= 1 && size <= kMostRanks, "a group's size must be from 1 to ", kMostRanks,
          ", but is ", size);
  require(rank >= 0 && rank < size, "the rank must be from 0 to ", size - 1, ", but is ", rank);
  const auto view = std::make_shared<Store>(store->with_timeout(options.timeout));
  if (options.join_stock) {
    const auto mesh = std::make_shared<Mesh>(rank, size, std::vector<std::unique_ptr<Link>>());
    try {
      auto transport =
          std::make_unique<StockTransport>(Gloo::join_stock(mesh, options.timeout, *view));
      return close_at_exit(
          std::make_shared<Group>(mesh, std::move(transport), options, "", all_ranks(size)));
    } catch (...) {
      throw mesh->fail(current_error());
    }
  }

  Deadline deadline(options.timeout);
  const std::string address_hint = view->local_address().value_or("");
  StoreMeeting meeting(*view, rank, size, deadline);
  const JoinedMesh connection =
      connect_ranks({rank, size, terms_of(size, options), address_hint,
                     [&](const std::string& mine) { return meeting.all_gather(mine); },
                     [&] { meeting.throw_if_given_up(); },
                     [&](const Error& error) { return meeting.give_up(error); }},
                    deadline);
  try {
    meeting.finish();
  } catch (...) {
    throw connection.mesh->fail(current_error());
  }
  return complete(connection, options, all_ranks(size));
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
  const auto unless_interrupted = [](const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw error;
  };
  try {
    const auto [store, rank, size] = find_meeting(kPatience);
    if (size < 2 || size > kMostRanks || rank < 0 || rank >= size) return;
    Deadline deadline(kPatience);
    StoreMeeting meeting(store->with_timeout(kPatience), rank, size, deadline);
    const std::string terms = describe_refusal(reason);
    try {
      meeting.all_gather(Writer().text(terms).text(random_token()).bytes());
    } catch (const Error& error) {
      unless_interrupted(error);
    }
    meeting.give_up({DDP_ERROR_MISMATCH, concat("rank ", rank, " asked for ", terms), {rank}});
  } catch (const Error& error) {
    unless_interrupted(error);
  }
}

std::shared_ptr<Group> split_group(Group& parent, int64_t color, int64_t key,
                                   const GroupOptions& options) {
  const auto choose_members = [&](Watch& watch) {
    const auto choices = watch.mesh().all_gather(Writer().number(color).number(key).bytes(), watch);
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
