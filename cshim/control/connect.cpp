#include "control/connect.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <system_error>

#include "base/process.h"
#include "base/wire.h"
#include "control/watch.h"
#include "net/host.h"

namespace ddpffi {
namespace {

// Goes up whenever ranks of two releases could misunderstand each other.
constexpr int kProtocolVersion = 1;

// What a rank tells the others about itself.
struct Card {
  std::string terms;
  // Whoever connects to this rank proves with it that they belong to the job.
  std::string secret;
  std::string network;
  std::string pid_space;
  int64_t pid = 0;
  int64_t user = 0;
  std::string address_hint;
  Endpoint endpoint;

  std::string pack() const {
    return Writer()
        .text(terms)
        .text(secret)
        .text(network)
        .text(pid_space)
        .number(pid)
        .number(user)
        .text(address_hint)
        .text(endpoint.address)
        .number(endpoint.port)
        .bytes();
  }
};

std::vector<Card> exchange_cards(const Introduction& introduction, const Card& mine) {
  const std::vector<std::string> texts = introduction.all_gather(mine.pack());
  std::vector<std::string> terms;
  terms.reserve(texts.size());
  for (const std::string& text : texts) terms.push_back(Reader(text).text());
  if (std::ranges::count(terms, mine.terms) != std::ssize(terms)) {
    throw disagreement_error("the ranks disagree about the group", "asked for", terms);
  }
  std::vector<Card> cards;
  for (const std::string& text : texts) {
    Reader in(text);
    cards.push_back({in.text(),
                     in.text(),
                     in.text(),
                     in.text(),
                     in.number(),
                     in.number(),
                     in.text(),
                     {in.text(), in.number()}});
  }
  return cards;
}

// Each rank connects to the lower ones, and accepts the higher ones.
class LinkMaker {
 public:
  LinkMaker(const Introduction& introduction, std::vector<Card> cards, const Listening& listening)
      : introduction_(introduction),
        rank_(introduction.rank),
        cards_(std::move(cards)),
        listening_(listening),
        peers_(cards_.size()) {}

  std::vector<std::unique_ptr<Link>> make(Deadline& deadline) {
    for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) watch_process(peer);
    for (int64_t peer = 0; peer < rank_; ++peer) {
      try {
        peers_[peer].socket = start_connecting(cards_[peer].endpoint);
      } catch (const Error& error) {
        throw_lost(peer, error.what());
      }
    }
    while (!unlinked().empty()) {
      poll_interrupt();
      if (deadline.expired()) {
        throw timeout_error("connecting the process group", deadline.timeout(), unlinked());
      }
      wait_and_step(deadline.next_sleep());
    }
    std::vector<std::unique_ptr<Link>> links;
    links.reserve(peers_.size());
    for (Peer& peer : peers_) {
      links.push_back(peer.linked
                          ? std::make_unique<Link>(std::move(peer.socket), std::move(peer.process))
                          : nullptr);
    }
    return links;
  }

 private:
  struct Peer {
    Fd socket;
    Fd process;
    bool linked = false;
  };
  struct Caller {
    Fd socket;
    std::string greeting;
  };

  static std::string greeting(const Card& to, int64_t from) {
    return Writer().text(to.secret).number(from).bytes();
  }

  // A pidfd tells of a death even if some child of the dead rank holds its socket open.
  void watch_process(int64_t peer) {
    const Card& card = cards_[peer];
    const Card& mine = cards_[rank_];
    if (card.pid_space.empty() || card.pid_space != mine.pid_space || card.pid == mine.pid) return;
    const auto descriptor = static_cast<int>(syscall(SYS_pidfd_open, card.pid, 0));
    if (descriptor >= 0) {
      peers_[peer].process = Fd(descriptor, "watch a process");
    } else if (errno == ESRCH) {
      throw lost(peer, "it died");
    }
  }

  Ranks unlinked() const {
    Ranks ranks;
    for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_ && !peers_[peer].linked) ranks.push_back(peer);
    }
    return ranks;
  }

  static Error lost(int64_t peer, const std::string& cause) {
    return {DDP_ERROR_PEER_LOST,
            concat("lost rank ", peer, " while forming the process group: ", cause),
            {peer}};
  }

  // A rank that closed its connection may only have been the first to see another die.
  [[noreturn]] void throw_lost(int64_t peer, const std::string& cause) const {
    std::vector<pollfd> processes;
    processes.reserve(peers_.size());
    for (const Peer& other : peers_) processes.push_back({other.process.get(), POLLIN, 0});
    poll(processes.data(), processes.size(), kPollInterval.count() / 2);
    const auto dead = std::ranges::find_if(processes, [](auto& end) { return end.revents != 0; });
    throw dead == processes.end() ? lost(peer, cause) : lost(dead - processes.begin(), "it died");
  }

  void wait_and_step(Millis sleep) {
    std::vector<pollfd> watched;
    for (const Peer& peer : peers_) {
      watched.push_back({peer.process.get(), POLLIN, 0});
      watched.push_back(
          {peer.socket.get(), static_cast<int16_t>(peer.linked ? POLLRDHUP : POLLOUT), 0});
    }
    watched.push_back({listening_.socket.get(), POLLIN, 0});
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    if (poll(watched.data(), watched.size(), static_cast<int>(sleep.count())) <= 0) {
      introduction_.throw_if_given_up();
    }

    for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
      if (watched[2 * peer].revents != 0) throw lost(peer, "it died");
    }
    for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
      if (watched[2 * peer + 1].revents == 0) continue;
      if (peers_[peer].linked) throw_lost(peer, "it closed its connection");
      greet(peer);
    }
    while (Fd socket = accept_connection(listening_)) callers_.push_back({std::move(socket), {}});
    callers_.remove_if([&](Caller& caller) { return hear(caller); });
  }

  void greet(int64_t peer) {
    const std::string text = greeting(cards_[peer], rank_);
    if (send(peers_[peer].socket.get(), text.data(), text.size(), MSG_NOSIGNAL) !=
        std::ssize(text)) {
      throw_lost(peer, concat("cannot connect to it at ", cards_[peer].endpoint.address, ": ",
                              std::generic_category().message(errno)));
    }
    peers_[peer].linked = true;
  }

  // Returns whether we are done with the caller, as a peer or as a stranger.
  bool hear(Caller& caller) {
    const size_t full_size = greeting(cards_[rank_], 0).size();
    std::string part(full_size - caller.greeting.size(), '\0');
    const ssize_t size = recv(caller.socket.get(), part.data(), part.size(), 0);
    if (size <= 0) return size == 0 || (errno != EAGAIN && errno != EINTR);
    caller.greeting.append(part, 0, static_cast<size_t>(size));
    if (caller.greeting.size() < full_size) return false;
    for (int64_t peer = rank_ + 1; peer < std::ssize(peers_); ++peer) {
      if (!peers_[peer].linked && caller.greeting == greeting(cards_[rank_], peer)) {
        peers_[peer].socket = std::move(caller.socket);
        peers_[peer].linked = true;
        break;
      }
    }
    return true;
  }

  const Introduction& introduction_;
  const int64_t rank_;
  const std::vector<Card> cards_;
  const Listening& listening_;
  std::vector<Peer> peers_;
  std::list<Caller> callers_;
};

std::string why_not_local(const std::vector<Card>& cards) {
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    const Card& card = cards[rank];
    if (card.network != cards[0].network) {
      return concat("rank ", rank, " is on another host or network namespace than rank 0");
    }
    if (card.user != cards[0].user) return concat("rank ", rank, " runs as another user");
    if (card.endpoint.address.empty()) return concat("rank ", rank, " may not use Unix sockets");
  }
  return "";
}

// Leaves `listening` ready for the peers, and `connection` complete but for its mesh.
std::vector<Card> introduce(const Introduction& introduction, Listening& listening,
                            JoinedMesh& connection) {
  try {
    listening = listen_unix();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the empty endpoint tells the others
  }
  Card mine{concat(introduction.terms, ", protocol ", kProtocolVersion),
            random_token(),
            network_identity(),
            pid_space_identity(),
            getpid(),
            geteuid(),
            introduction.address_hint,
            listening.endpoint};
  std::vector<Card> cards = exchange_cards(introduction, mine);

  connection = {nullptr, "127.0.0.1", why_not_local(cards)};
  if (!connection.why_not_local.empty()) {
    std::vector<std::string> remote_hints;
    for (const Card& card : cards) {
      if (card.network != mine.network) remote_hints.push_back(card.address_hint);
    }
    if (!remote_hints.empty()) {
      connection.address = reachable_address(mine.address_hint, remote_hints);
    }
    listening = listen_tcp(connection.address);
    mine.endpoint = listening.endpoint;
    cards = exchange_cards(introduction, mine);
  }
  return cards;
}

}  // namespace

JoinedMesh connect_ranks(const Introduction& introduction, Deadline& deadline) {
  Listening listening;
  std::optional<LinkMaker> maker;
  JoinedMesh connection;
  try {
    maker.emplace(introduction, introduce(introduction, listening, connection), listening);
    connection.mesh =
        std::make_shared<Mesh>(introduction.rank, introduction.size, maker->make(deadline));
    // After this, all ranks read their links, and so can be told of a failure through those.
    Watch watch(*connection.mesh, "forming the process group", deadline.timeout());
    connection.mesh->all_gather("", watch);
  } catch (...) {
    const Error error = current_error();
    if (connection.mesh) connection.mesh->fail(error);
    throw introduction.give_up(error);
  }
  return connection;
}

Error disagreement_error(const std::string& opening, const char* verb,
                         const std::vector<std::string>& texts) {
  std::vector<Ranks> factions;
  for (int64_t rank = 0; rank < std::ssize(texts); ++rank) {
    const auto same = std::ranges::find(factions, texts[rank],
                                        [&](const Ranks& ranks) { return texts[ranks[0]]; });
    (same == factions.end() ? factions.emplace_back() : *same).push_back(rank);
  }
  const Ranks& largest = *std::ranges::max_element(factions, {}, &Ranks::size);
  std::string message = opening + ":";
  Ranks at_fault;
  for (const Ranks& ranks : factions) {
    message += concat(&ranks == factions.data() ? " " : "; ", name_ranks(ranks).str(), ' ', verb,
                      ' ', texts[ranks[0]]);
    if (&ranks != &largest) at_fault.insert(at_fault.end(), ranks.begin(), ranks.end());
  }
  return {DDP_ERROR_MISMATCH, message, at_fault};
}

}  // namespace ddpffi
