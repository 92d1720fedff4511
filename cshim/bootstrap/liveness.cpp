#include "bootstrap/liveness.h"

#include <poll.h>

#include <map>
#include <set>

#include "base/process.h"
#include "net/host.h"
#include "store/wire.h"

namespace ddpffi {
namespace {

constexpr const char* kTicketsKey = "ddpffi/tickets";
constexpr const char* kNoticeKey = "ddpffi/notice";

// What one rank of this process remembers from one rendezvous to the next.
struct SeenStamps {
  int64_t last_left = 0;
  std::set<std::string> heard;
};

std::string ticket_key(int64_t ticket) { return concat("ddpffi/ticket/", ticket); }

// A job that shows no sign of having several hosts opens no port, and gets an empty address.
std::string outside_address(const Route& to_store) {
  if (chosen_interface().empty()) {
    const bool is_outside =
        !to_store.local.empty() && !SocketAddress::literal(to_store.local, 0).is_loopback();
    return is_outside ? to_store.local : "";
  }
  const std::vector<Interface> chosen = outside_interfaces(to_store.local);
  return chosen.empty() ? "" : chosen[0].address;
}

// The least offset that the answer allows, so that it is 0 for a clock that agrees with ours.
int64_t server_clock_offset(const Store& store) {
  const int64_t asked = wall_time();
  const std::optional<int64_t> theirs = parse_integer(store.note(wire::kClockNote));
  const int64_t answered = std::max(asked, wall_time());
  return theirs && *theirs > 0 ? *theirs - std::clamp(*theirs, asked, answered) : 0;
}

}  // namespace

void Liveness::arrive(const Route& to_store) {
  clock_offset_ = server_clock_offset(store_);
  first_refusals_ = store_.note(wire::kNoRoomNote);
  first_notice_ = store_.try_get(kNoticeKey);
  if (first_notice_) {
    const auto notice = decode<Notice>(*first_notice_);
    if (!tokens_.is_foreign(notice.stamp.token) && notice.stamp.size == size_) {
      earlier_failure_ = notice.error.unpack();
    }
  }
  network_ = network_identity();
  Ticket mine{{tokens_.make(), now(), size_}, rank_};
  if (Fd listener = listen_on_this_host(mine.stamp.token)) {
    listeners_.push_back(std::move(listener));
    mine.network = network_;
  }
  mine.address = outside_address(to_store);
  if (!mine.address.empty()) {
    listeners_.push_back(listen_at(SocketAddress::literal(mine.address, 0)));
    mine.port = SocketAddress::bound_to(listeners_.back()).port();
  }
  ticket_ = store_.add(kTicketsKey, 1);
  store_.set(ticket_key(ticket_), encode(mine));
  before_.ticket = ticket_ - 1;
  after_.ticket = ticket_ + 1;
}

bool Liveness::note_if_new(const Stamp& stamp) const {
  const int64_t started = wall_time(process_start());
  auto by_rank = ProcessWide<std::map<int64_t, SeenStamps>>::lock();
  SeenStamps& mine = (*by_rank)[rank_];
  return !tokens_.is_foreign(stamp.token) && stamp.size == size_ &&
         stamp.time > std::max(started, mine.last_left) + clock_offset_ &&
         mine.heard.insert(stamp.token).second;
}

void Liveness::poll_failures() {
  if (const auto bytes = store_.try_get(kNoticeKey)) {
    auto notice = decode<Notice>(*bytes);
    if (bytes != first_notice_) notice.stamp.time = INT64_MAX;
    if (note_if_new(notice.stamp)) throw notice.error.unpack();
  }
  connect_to(before_);
  connect_to(after_);
}

void Liveness::poll_server() {
  if (store_.note(wire::kNoRoomNote) == first_refusals_) return;
  const Error error(DDP_ERROR_PEER_LOST,
                    "the store has refused a client, because the process that serves it has run "
                    "out of file descriptors (ulimit -n)");
  post_notice(store_, error, tokens_.make());
  throw Error(error);
}

void Liveness::await_arrivals(const Store& store) const {
  const auto have_all_come = [&] {
    poll_interrupt();
    return store.add(kTicketsKey, 0) >= size_;
  };
  poll_until(std::chrono::seconds(1), have_all_come, Backoff(Millis(10)));
}

Fd Liveness::start_connecting_to(const Ticket& ticket) const {
  if (without_addresses(ticket.network) == without_addresses(network_)) {
    Fd socket = start_connecting(address_on_this_host(ticket.stamp.token));
    // With other addresses, it may be on a clone of this machine.
    if (socket || ticket.network == network_) return socket;
  }
  errno = EHOSTUNREACH;
  // An address that this host has too would lead to the wrong one.
  if (ticket.address.empty() || is_own_address(ticket.address)) return {};
  return start_connecting(SocketAddress::literal(ticket.address, ticket.port));
}

void Liveness::connect_to(Neighbour& neighbour) {
  for (; neighbour.ticket > 0; neighbour.ticket += neighbour.step) {
    if (!neighbour.socket) {
      const auto bytes = store_.try_get(ticket_key(neighbour.ticket));
      if (!bytes) return;
      const auto ticket = decode<Ticket>(*bytes);
      neighbour.stamp = ticket.stamp;
      neighbour.rank = ticket.rank;
      if (tokens_.is_foreign(ticket.stamp.token)) continue;
      neighbour.socket = start_connecting_to(ticket);
      // Another user's socket, or no route.
      if (!neighbour.socket && errno != ECONNREFUSED) continue;
    }
    if (neighbour.socket && !await_socket(neighbour.socket, POLLIN, Millis(0))) {
      // The neighbour is alive, so its death counts later however old its ticket is.
      if (await_socket(neighbour.socket, POLLOUT, Millis(0))) neighbour.stamp.time = INT64_MAX;
      return;
    }
    const bool was_reached = neighbour.stamp.time == INT64_MAX || !neighbour.socket ||
                             socket_error(neighbour.socket) == ECONNREFUSED;
    neighbour.socket = Fd();
    const std::string ticket = store_.try_get(ticket_key(neighbour.ticket)).value_or("");
    if (ticket.empty() || decode<Ticket>(ticket).stamp.token != neighbour.stamp.token) continue;
    if (!was_reached || !note_if_new(neighbour.stamp)) continue;
    const Error death(
        DDP_ERROR_PEER_LOST,
        {name_rank(neighbour.rank), " died, or its host vanished, during the rendezvous"},
        {neighbour.rank});
    post_notice(store_, death, neighbour.stamp.token);
    throw Error(death);
  }
}

void Liveness::post_notice(const Store& store, const Error& error, const std::string& token) const {
  // Mark the notice as seen, so that it cannot end our own next rendezvous.
  note_if_new({token, INT64_MAX, size_});
  store.set(kNoticeKey, encode(Notice{{token, now(), size_}, PackedError(error)}));
}

void Liveness::leave(const Store& store, bool succeeded) {
  (*ProcessWide<std::map<int64_t, SeenStamps>>::lock())[rank_].last_left = wall_time();
  if (ticket_ != 0) store.delete_key(ticket_key(ticket_));
  if (succeeded && rank_ == 0) {
    store.delete_key(kTicketsKey);
    store.delete_key(kNoticeKey);
  } else if (const auto notice = succeeded ? std::nullopt : store.try_get(kNoticeKey)) {
    // Mark the notice as seen, so that it cannot end our next rendezvous.
    note_if_new(decode<Notice>(*notice).stamp);
  }
}

}  // namespace ddpffi
