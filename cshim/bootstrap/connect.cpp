#include "control/connect.h"

#include <unistd.h>

#include "base/process.h"
#include "base/wire.h"
#include "control/fault_report.h"
#include "control/inquiry.h"
#include "control/store_meeting.h"
#include "net/host.h"
#include "net/socket.h"

namespace ddpffi {
namespace {

// A rank that declines gives its terms and its secret, and no more.
Topology exchange_cards(StoreMeeting& meeting, const Card& mine, int64_t rank) {
  const std::vector<std::string> packed = meeting.all_gather(mine.pack());
  std::vector<Claim> claims;
  for (const std::string& bytes : packed) {
    Reader in(bytes);
    claims.push_back({in.text(), (in.text(), in.at_end())});
  }
  if (std::ranges::count(claims, mine.terms, &Claim::text) != std::ssize(claims)) {
    throw disagreement_error("the ranks disagree about the group", "asked for", claims, rank);
  }
  std::vector<Card> cards(packed.size());
  std::ranges::transform(packed, cards.begin(), Card::unpack);
  return Topology(std::move(cards));
}

Fd listen_for_other_hosts(Card& mine, const Topology& topology) {
  std::vector<std::string> hints;
  for (int64_t rank = 0; rank < topology.size(); ++rank) {
    const Card& card = topology.card(rank);
    if (card.network != mine.network) hints.push_back(card.address_hint);
  }
  mine.address = hints.empty() ? "127.0.0.1" : reachable_address(mine.address_hint, hints);
  Fd listener = listen_at(SocketAddress::literal(mine.address, 0));
  mine.port = SocketAddress::bound_to(listener).port();
  return listener;
}

}  // namespace

Team connect_ranks(const Store& store, int64_t rank, int64_t size, const std::string& terms,
                   Millis timeout) {
  Deadline deadline(timeout);
  StoreMeeting meeting(store, rank, size, deadline);
  // These outlast giving up: peers that saw our sockets close first would blame us for that.
  Fd unix_listener;
  Fd tcp_listener;
  std::shared_ptr<Mesh> mesh;
  std::optional<Team> team;
  try {
    // For listening, watching two neighbours, and reading the files that say where we are.
    require_spare_descriptors(size > 1 ? 8 : 4, "meeting the other ranks");
    Card mine{concat(terms, ", protocol ", kProtocolVersion),
              random_token(),
              network_identity(),
              pid_space_identity(),
              getpid(),
              geteuid(),
              store.local_address().value_or("")};
    mine.launched_rank = launched_rank();
    mine.place = Inquiry::place_of_this_thread();
    const std::string socket_name = random_token();
    unix_listener = listen_on_this_host(socket_name);
    // With no name, this rank is a host by itself.
    if (unix_listener) mine.socket_name = socket_name;
    Topology topology = exchange_cards(meeting, mine, rank);
    if (topology.hosts_of(all_ranks(size)).size() > 1) {
      tcp_listener = listen_for_other_hosts(mine, topology);
      topology = exchange_cards(meeting, mine, rank);
    }
    mesh = std::make_shared<Mesh>(rank, std::move(topology), std::move(unix_listener),
                                  std::move(tcp_listener));
    team.emplace(std::make_shared<Roster>(mesh, 0, all_ranks(size), rank));
    Watch watch(*team, kForming, timeout);
    await_links(*team, watch);
    meeting.finish();
    return *team;
  } catch (...) {
    const Error error = current_error().during(kForming);
    throw meeting.give_up(team ? team->roster().fail(error) : error);
  }
}

void await_links(const Team& team, Watch& watch) {
  team.await(watch, Watch::kWholeTeam, [&] { return team.roster().unlinked_neighbours(); });
  team.all_gather("", watch);
}

void decline_meeting(const Store& store, int64_t rank, int64_t size, const std::string& reason,
                     Millis patience) {
  Deadline deadline(patience);
  StoreMeeting meeting(store.with_timeout(patience), rank, size, deadline);
  const std::string terms = Claim::refusal(reason).text;
  try {
    meeting.all_gather(Writer().text(terms).text(random_token()).bytes());
  } catch (const Error& error) {
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
  meeting.give_up(
      Error(DDP_ERROR_MISMATCH, {name_rank(rank), " asked for ", terms}, {rank}).as_bystander());
}

}  // namespace ddpffi
