#include "bootstrap/liveness.h"

#include <poll.h>

#include <map>
#include <set>

#include "base/process.h"
#include "net/host.h"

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

int64_t wall_time(std::chrono::system_clock::time_point time = std::chrono::system_clock::now()) {
  return std::chrono::ceil<Millis>(time.time_since_epoch()).count();
}

// A job on one host has no use for GLOO_SOCKET_IFNAME, and so must not fail for a wrong one.
std::string outside_address(const Store& store) {
  try {
    return announced_address(store.local_address().value_or(""));
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_INVALID_ARGUMENT) throw;
    return "";
  }
}

}  // namespace

void Liveness::arrive() {
  network_ = network_identity();
  Ticket mine{{tokens_.make(), wall_time(), size_}, rank_};
  if (Fd listener = listen_on_this_host(mine.stamp.token)) {
    listeners_.push_back(std::move(listener));
    mine.network = network_;
  }
  // A job that shows no sign of having several hosts opens no port.
  mine.address = outside_address(store_);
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
         stamp.time > std::max(started, mine.last_left) && mine.heard.insert(stamp.token).second;
}

void Liveness::poll_failures() {
  if (const auto bytes = store_.try_get(kNoticeKey)) {
    const auto notice = decode<Notice>(*bytes);
    if (note_if_new(notice.stamp)) throw notice.error.unpack();
  }
  connect_to(before_);
  connect_to(after_);
}

void Liveness::connect_to(Neighbour& neighbour) {
  for (; neighbour.ticket > 0; neighbour.ticket += neighbour.step) {
    if (!neighbour.socket) {
      const auto bytes = store_.try_get(ticket_key(neighbour.ticket));
      if (!bytes) return;
      const auto ticket = decode<Ticket>(*bytes);
      neighbour.stamp = ticket.stamp;
      neighbour.rank = ticket.rank;
      const bool is_near = ticket.network == network_;
      if (tokens_.is_foreign(ticket.stamp.token) || (!is_near && ticket.address.empty())) continue;
      neighbour.socket =
          start_connecting(is_near ? address_on_this_host(ticket.stamp.token)
                                   : SocketAddress::literal(ticket.address, ticket.port));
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
  store.set(kNoticeKey, encode(Notice{{token, wall_time(), size_}, PackedError(error)}));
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
