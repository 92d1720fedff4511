#include "bootstrap/connect.h"

#include <unistd.h>

#include <map>
#include <set>
#include <span>

#include "base/process.h"
#include "base/variables.h"
#include "base/wire.h"
#include "bootstrap/addresses.h"
#include "bootstrap/rendezvous.h"
#include "diagnostics/launcher_report.h"
#include "diagnostics/stall_detector.h"
#include "net/host.h"
#include "net/socket.h"
#include "store/launchers.h"

namespace ddpffi {
namespace {

// The start of a PeerInfo in every release, and all that a rank sends when it declines.
struct Introduction {
  auto fields() { return std::tie(terms, secret); }

  std::string terms;
  std::string secret;
};

class LauncherReporter final : public GroupObserver {
 public:
  explicit LauncherReporter(const PeerTable& table) : table_(table) { report_recovery(); }

  void on_failure(const Error& cause) override {
    Ranks at_fault;
    for (const int64_t rank : table_.has_links() ? cause.ranks() : Ranks()) {
      if (rank < table_.size()) at_fault.push_back(table_.info(rank).launched_rank);
    }
    report_group_failure(cause.code(), at_fault);
  }

 private:
  const PeerTable& table_;
};

GroupObservers make_diagnostics(PeerTable& peer_table) {
  GroupObservers observers;
  observers.push_back(std::make_unique<LauncherReporter>(peer_table));
  observers.push_back(std::make_unique<StallDetector>(peer_table));
  return observers;
}

Topology exchange_peer_info(Rendezvous& rendezvous, const PeerInfo& mine, int64_t rank) {
  const std::vector<std::string> packed = rendezvous.all_gather(encode(mine));
  std::vector<Claim> claims;
  for (const std::string& bytes : packed) {
    Reader in(bytes);
    const std::string terms = in.read<Introduction>().terms;
    claims.push_back({terms, /*is_refusal=*/in.at_end()});
  }
  if (std::ranges::count(claims, mine.terms, &Claim::text) != std::ssize(claims)) {
    throw disagreement_error("the ranks disagree about the group", "asked for", claims, rank);
  }
  std::vector<PeerInfo> infos(packed.size());
  std::ranges::transform(packed, infos.begin(), decode<PeerInfo>);
  return Topology(std::move(infos));
}

// Whether two ranks differ in nothing but their hosts' addresses. Either an address has come or
// gone between their starts, or their machines are clones.
bool has_doubtful_hosts(const Topology& topology) {
  std::map<std::string_view, std::string_view> networks;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    const std::string& network = topology.info(rank).network;
    if (networks.try_emplace(without_addresses(network), network).first->second != network) {
      return true;
    }
  }
  return false;
}

// The `network` of the first rank whose Unix socket exists here, which settles that doubt.
std::string first_network_in_reach(const Topology& topology, const std::string& own) {
  std::set<std::string_view> tried;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    const PeerInfo& info = topology.info(rank);
    if (without_addresses(info.network) != without_addresses(own) || info.socket_name.empty() ||
        !tried.insert(info.network).second) {
      continue;
    }
    // These errors come from a full backlog, and from another user's socket.
    if (start_connecting(address_on_this_host(info.socket_name)) || errno == EAGAIN ||
        errno == EACCES) {
      return info.network;
    }
  }
  return own;
}

Fd listen_for_other_hosts(PeerInfo& mine, std::string address) {
  mine.address = std::move(address);
  Fd listener = listen_at(SocketAddress::literal(mine.address, 0));
  mine.port = SocketAddress::bound_to(listener).port();
  return listener;
}

// Returns null if the ranks are to link without a key. Each rank decides that by its own setting.
std::shared_ptr<Key> key_for_links(std::shared_ptr<Key> key, const Topology& topology) {
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    if (topology.info(rank).has_key == topology.info(0).has_key) continue;
    const auto [with, without] =
        topology.info(0).has_key ? std::pair(int64_t{0}, rank) : std::pair(rank, int64_t{0});
    throw Error(DDP_ERROR_MISMATCH,
                {name_rank(without), " has DDPFFI_KEY=none, but ", name_rank(with),
                 " uses a key: set it to none on every host, or give every host the same key"},
                {rank});
  }
  return key->is_off() ? nullptr : std::move(key);
}

// Others may be able to write to the store, so the ranks repeat over the links what they put there.
void confirm_peer_info(const Team& team, WaitContext& waiter) {
  const PeerTable& table = team.peer_table();
  waiter.await(team, WaitContext::kWholeTeam,
               [&] { return team.peer_table().unlinked_neighbours(); });
  for (int64_t rank = 0;
       const std::string& told : team.all_gather(encode(table.info(team.rank())), waiter)) {
    if (told != encode(table.info(rank))) {
      fail(DDP_ERROR_SYSTEM, "someone has changed the address of ", name_rank(rank),
           " in the store");
    }
    ++rank;
  }
}

void share_vote_log(const Team& team, WaitContext& waiter) {
  const Ranks& host = team.own_host();
  if (host.size() == 1) return;
  Fd file;
  if (team.rank() == host[0]) {
    file = VoteLog::make_host_file();
    for (const int64_t peer : std::span(host).subspan(1)) {
      team.send(peer, Topic::kVoteLog, "", waiter, file.get());
    }
  } else {
    file = std::move(team.receive({host[0]}, Topic::kVoteLog, waiter)[0].attachment);
  }
  team.peer_table().mesh().vote_log().share_with_host(std::move(file));
}

}  // namespace

Team connect_ranks(const Store& store, int64_t rank, int64_t size, const std::string& terms,
                   const std::string& job, Millis timeout) {
  Rendezvous rendezvous(store, rank, size, job, timeout);
  // These must stay open until give_up() has published the cause. A peer that saw them close first
  // would report that this rank died.
  Fd unix_listener;
  Fd tcp_listener;
  std::shared_ptr<Mesh> mesh;
  std::optional<Team> team;
  try {
    // For the listeners, the two liveness connections, and the files that identify this host.
    require_spare_descriptors(size > 1 ? 8 : 4, "the rendezvous");
    const AddressChoice addresses(rendezvous.route_to_store());
    PeerInfo mine{concat(terms, job.empty() ? "" : ", job ", job, ", protocol ", kProtocolVersion),
                  random_token(),
                  network_identity(),
                  pid_space_identity(),
                  getpid(),
                  geteuid(),
                  addresses.offer()};
    mine.launched_rank = launched_rank();
    mine.simulated_host = variable("DDPFFI_SIMULATED_HOST").value_or("");
    VoteLog vote_log(mine.secret);
    mine.witness_port = vote_log.launcher_port();
    mine.place = StallDetector::place_of_this_thread();
    const std::string socket_name = random_token();
    unix_listener = listen_on_this_host(socket_name);
    // A rank with no Unix socket counts as the only rank of its host.
    if (unix_listener) mine.socket_name = socket_name;
    Topology topology = exchange_peer_info(rendezvous, mine, rank);
    if (has_doubtful_hosts(topology)) {
      mine.network = first_network_in_reach(topology, mine.network);
      topology = exchange_peer_info(rendezvous, mine, rank);
    }
    std::shared_ptr<Key> key;
    if (topology.hosts_of(all_ranks(size)).size() > 1) {
      key = Key::from_environment();
      mine.has_key = !key->is_off();
      if (mine.has_key) key->prepare();
      tcp_listener = listen_for_other_hosts(mine, addresses.choose(topology, rank));
      topology = exchange_peer_info(rendezvous, mine, rank);
      key = key_for_links(key, topology);
    }
    mesh = std::make_shared<Mesh>(rank, std::move(topology), std::move(unix_listener),
                                  std::move(tcp_listener), key, std::move(vote_log));
    team.emplace(std::make_shared<PeerTable>(mesh, 0, 0, all_ranks(size), rank, make_diagnostics));
    WaitContext waiter(*team, kForming, timeout);
    confirm_peer_info(*team, waiter);
    share_vote_log(*team, waiter);
    rendezvous.finish();
    return *team;
  } catch (...) {
    const Error error = current_error().during(kForming);
    throw rendezvous.give_up(team ? team->peer_table().fail(error) : error);
  }
}

Team team_without_links(int64_t rank, int64_t size) {
  return Team(std::make_shared<PeerTable>(nullptr, 0, 0, all_ranks(size), rank, make_diagnostics));
}

void await_links(const Team& team, WaitContext& waiter) {
  waiter.await(team, WaitContext::kWholeTeam,
               [&] { return team.peer_table().unlinked_neighbours(); });
  team.all_gather("", waiter);
}

void decline_rendezvous(const Store& store, int64_t rank, int64_t size, const std::string& reason,
                        Millis timeout) {
  Rendezvous rendezvous(store.with_timeout(timeout), rank, size, job_identity(), timeout);
  const std::string terms = Claim::refusal(reason).text;
  try {
    rendezvous.all_gather(encode(Introduction{terms, random_token()}));
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
  rendezvous.give_up(
      Error(DDP_ERROR_MISMATCH, {name_rank(rank), " asked for ", terms}, {rank}).as_bystander());
}

}  // namespace ddpffi
