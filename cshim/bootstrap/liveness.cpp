#include "control/presence.h"

#include <poll.h>

#include <map>
#include <set>

#include "base/process.h"
#include "base/wire.h"
#include "net/host.h"

namespace ddpffi {
namespace {

constexpr const char* kTicketsKey = "ddpffi/tickets";
constexpr const char* kNoticeKey = "ddpffi/notice";

// Of a rank of this process.
struct Memory {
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

void Presence::arrive() {
  network_ = network_identity();
  const std::string token = random_token();
  if (Fd listener = listen_on_this_host(token)) listeners_.push_back(std::move(listener));
  // A job that shows no sign of having several hosts opens no port.
  const std::string address = outside_address(store_);
  int64_t port = 0;
  if (!address.empty()) {
    listeners_.push_back(listen_at(SocketAddress::literal(address, 0)));
    port = SocketAddress::bound_to(listeners_.back()).port();
  }
  Writer mine;
  mine.text(token).number(wall_time()).number(size_).number(rank_);
  mine.text(std::ssize(listeners_) > (port != 0 ? 1 : 0) ? network_ : "")
      .text(address)
      .number(port);
  ticket_ = store_.add(kTicketsKey, 1);
  store_.set(ticket_key(ticket_), mine.bytes());
  before_.ticket = ticket_ - 1;
  after_.ticket = ticket_ + 1;
}

bool Presence::is_news(const Stamp& stamp) const {
  const int64_t started = wall_time(process_start());
  auto memory = ProcessWide<std::map<int64_t, Memory>>::lock();
  Memory& mine = (*memory)[rank_];
  return stamp.size == size_ && stamp.time > std::max(started, mine.last_left) &&
         mine.heard.insert(stamp.token).second;
}

void Presence::look_around() {
  if (const auto notice = store_.try_get(kNoticeKey)) {
    Reader in(*notice);
    if (is_news({in.text(), in.number(), in.number()})) throw in.error();
  }
  watch(before_);
  watch(after_);
}

void Presence::watch(Neighbour& neighbour) {
  for (; neighbour.ticket > 0; neighbour.ticket += neighbour.step) {
    const bool was_watched = static_cast<bool>(neighbour.socket);
    if (!was_watched) {
      const auto ticket = store_.try_get(ticket_key(neighbour.ticket));
      if (!ticket) return;
      Reader in(*ticket);
      neighbour.stamp = {in.text(), in.number(), in.number()};
      neighbour.rank = in.number();
      const bool is_near = in.text() == network_;
      const std::string address = in.text();
      if (!is_near && address.empty()) continue;
      neighbour.socket = start_connecting(is_near ? address_on_this_host(neighbour.stamp.token)
                                                  : SocketAddress::literal(address, in.number()));
      // Another user's socket, or no route.
      if (!neighbour.socket && errno != ECONNREFUSED) continue;
    }
    if (neighbour.socket && !await_socket(neighbour.socket, POLLIN, Millis(0))) {
      // It lives, so its death would be news however long ago it came.
      if (await_socket(neighbour.socket, POLLOUT, Millis(0))) neighbour.stamp.time = INT64_MAX;
      return;
    }
    const bool was_reached = neighbour.stamp.time == INT64_MAX || !neighbour.socket ||
                             socket_error(neighbour.socket) == ECONNREFUSED;
    neighbour.socket = Fd();
    const std::string ticket = store_.try_get(ticket_key(neighbour.ticket)).value_or("");
    if (ticket.empty() || Reader(ticket).text() != neighbour.stamp.token) continue;
    if (!was_reached || !is_news(neighbour.stamp)) continue;
    const Error death(
        DDP_ERROR_PEER_LOST,
        {name_rank(neighbour.rank), " died, or its host vanished, while the ranks were meeting"},
        {neighbour.rank});
    post_notice(store_, neighbour.stamp.token, death);
    throw Error(death);
  }
}

void Presence::post_notice(const Store& store, const Error& for_peers) const {
  const std::string token = random_token();
  is_news({token, INT64_MAX, size_});
  post_notice(store, token, for_peers);
}

void Presence::post_notice(const Store& store, const std::string& token, const Error& error) const {
  store.set(kNoticeKey,
            Writer().text(token).number(wall_time()).number(size_).error(error).bytes());
}

void Presence::leave(const Store& store, bool has_met) {
  (*ProcessWide<std::map<int64_t, Memory>>::lock())[rank_].last_left = wall_time();
  if (ticket_ != 0) store.delete_key(ticket_key(ticket_));
  if (has_met && rank_ == 0) {
    store.delete_key(kTicketsKey);
    store.delete_key(kNoticeKey);
  } else if (const auto notice = has_met ? std::nullopt : store.try_get(kNoticeKey)) {
    // Whatever ended this meeting, the notice must not end our next.
    Reader in(*notice);
    is_news({in.text(), in.number(), in.number()});
  }
}

}  // namespace ddpffi
