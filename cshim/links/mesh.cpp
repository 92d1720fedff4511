#include "control/mesh.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/process.h"
#include "base/wire.h"
#include "net/socket.h"

namespace ddpffi {
namespace {

struct FrameHeader {
  uint64_t id;
  uint32_t size;
  uint16_t topic;
  uint16_t has_attachment;
};

struct KeptPorts {
  static constexpr size_t kMost = 8;
  std::deque<Fd> listeners;

  void after_fork() { listeners.clear(); }
};

std::string greeting(const Card& to, int64_t from) {
  return Writer().text(to.secret).number(from).bytes();
}

std::string describe_fate(int error_number, const SocketAddress& address) {
  const bool refused = error_number == ECONNREFUSED;
  if (error_number == 0 || error_number == ECONNRESET || error_number == EPIPE ||
      (refused && address.family() == AF_UNIX)) {
    return "died, or exited without closing the group";
  }
  return concat(refused ? "has exited, or " : "", "cannot be reached at ", address.host(), " (",
                describe_errno(error_number), ')');
}

// A failed attempt to connect shows in whichever call comes first.
int cause_of_end(const Channel& channel) {
  const int reading = channel.ending().value_or(0);
  return reading != 0 ? reading : channel.send_error();
}

}  // namespace

Mesh::Mesh(int64_t rank, Topology topology, Fd unix_listener, Fd tcp_listener)
    : rank_(rank),
      topology_(std::move(topology)),
      epoll_(epoll_create1(EPOLL_CLOEXEC), "watch the links"),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "watch the links"),
      tcp_listener_(std::move(tcp_listener)) {
  for (int64_t other = 0; other < topology_.size(); ++other) {
    if (other != rank && topology_.share_host(other, rank)) ++unlinked_locals_;
  }
  if (unlinked_locals_ > 0) unix_listener_ = std::move(unix_listener);
  watch(EPOLL_CTL_ADD, wakeup_, Source::kWakeup, 0, false);
  for (const Fd* listener : {&unix_listener_, &tcp_listener_}) {
    if (*listener) watch(EPOLL_CTL_ADD, *listener, Source::kListener, 0, false);
  }
}

void Mesh::attach(uint64_t id, User& user) {
  const std::lock_guard users_lock(users_mutex_);
  if (topology_.size() > 1 && !stopping_ && !thread_.joinable()) {
    thread_ = start_library_thread("ddpffi-mesh", [self = shared_from_this()] { self->serve(); });
  }
  users_[id] = &user;
  std::map<int64_t, std::string> fates;
  for (const std::lock_guard lock(mutex_); const auto& [rank, peer] : peers_) {
    if (peer.fate) fates[rank] = *peer.fate;
  }
  for (const auto& [rank, fate] : fates) user.on_link_end(rank, fate);
}

void Mesh::detach(uint64_t id) {
  std::unique_lock lock(users_mutex_);
  if (users_.erase(id) == 0 || !users_.empty() || stopping_.exchange(true)) return;
  lock.unlock();
  wake();
  finish_thread(thread_);
}

Mesh::Peer& Mesh::want(int64_t peer, Millis patience) {
  const auto [place, is_new] = peers_.try_emplace(peer);
  if (is_new) {
    place->second.dial_at = Clock::now() + (peer < rank_ ? Millis(0) : patience);
    // First, since the outbox may fill before there is a socket.
    if (peer < rank_) place->second.link.outbox() = greeting(topology_.card(peer), rank_);
    undialed_.insert(peer);
    wake();
  }
  return place->second;
}

void Mesh::expect(const Ranks& peers) {
  // For shared memory, and for a caller or two.
  int64_t needed = 4;
  const std::lock_guard lock(mutex_);
  for (const int64_t peer : peers) {
    if (!peers_.contains(peer)) needed += topology_.share_host(peer, rank_) ? 2 : 1;
  }
  require_spare_descriptors(needed, "linking the ranks");
  // A knock is wasted on a peer that is only slow, as many are when many share a host's cores.
  for (const int64_t peer : peers) want(peer, Millis(300 + 20 * std::ssize(peers)));
}

void Mesh::reach(int64_t peer) {
  const std::lock_guard lock(mutex_);
  want(peer, Millis(0));
}

bool Mesh::knows(int64_t peer) {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer);
}

bool Mesh::is_linked(int64_t peer) {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer) && peers_.at(peer).link.socket();
}

bool Mesh::has_link_ended(int64_t peer) {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer) && peers_.at(peer).fate;
}

uint64_t Mesh::send(int64_t rank, uint64_t id, Topic topic, std::string_view body, int attachment) {
  require(body.size() <= UINT32_MAX, "a message between ranks cannot hold 4 GiB");
  const FrameHeader header{id, static_cast<uint32_t>(body.size()), static_cast<uint16_t>(topic),
                           attachment >= 0};
  const std::lock_guard lock(mutex_);
  Peer& peer = want(rank, Millis(0));
  if (peer.fate) return 0;
  if (attachment >= 0) peer.link.attach(attachment);
  peer.link.outbox().append(reinterpret_cast<const char*>(&header), sizeof header).append(body);
  if (!peer.link_is_backed_up) flush(rank, peer);
  return peer.link.unsent() == 0 ? 0 : peer.link.flushed() + peer.link.unsent();
}

bool Mesh::has_sent(int64_t rank, uint64_t mark) {
  if (mark == 0) return true;
  const std::lock_guard lock(mutex_);
  const Peer& peer = want(rank, Millis(0));
  return peer.fate || peer.link.flushed() >= mark;
}

void Mesh::wake() { eventfd_write(wakeup_.get(), 1); }

void Mesh::flush(int64_t rank, Peer& peer) {
  if (!peer.link.socket()) return;
  peer.link.flush();
  const bool backed_up = peer.link.unsent() > 0;
  if (std::exchange(peer.link_is_backed_up, backed_up) == backed_up) return;
  watch(EPOLL_CTL_MOD, peer.link.socket(), Source::kLink, rank, backed_up);
}

void Mesh::watch(int operation, const Fd& descriptor, Source source, int64_t number, bool writing) {
  epoll_event event{writing ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    {.u64 = static_cast<uint64_t>(number) << 8 | static_cast<uint8_t>(source)}};
  if (epoll_ctl(epoll_.get(), operation, descriptor.get(), &event) != 0) fail_errno("watch a link");
}

// Closing is not enough while a forked child has the descriptor.
void Mesh::unwatch(const Fd& descriptor) {
  if (descriptor) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor.get(), nullptr);
}

void Mesh::serve() {
  while (!stopping_) {
    try {
      turn();
    } catch (...) {
      tell_users([error = current_error()](User& user) {
        user.on_mesh_error(error);
        // The cause may last, and messages that are pending end only at a tick.
        user.on_tick();
      });
      std::this_thread::sleep_for(kPollInterval);
    }
  }
  close_links();
}

void Mesh::turn() {
  dial_those_due();
  std::array<epoll_event, 64> events;  // Filled by epoll_wait.
  const auto until_tick = std::chrono::ceil<Millis>(next_tick_ - Clock::now());
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(),
                               static_cast<int>(std::max(until_tick, Millis(0)).count()));
  for (int i = 0; i < count; ++i) {
    const auto rank = static_cast<int64_t>(events[i].data.u64 >> 8);
    const auto source = static_cast<Source>(events[i].data.u64 & 0xff);
    if (source != Source::kLink || events[i].events != EPOLLIN) next_tick_ = {};
    eventfd_t wakeups = 0;
    switch (source) {
      case Source::kWakeup:
        eventfd_read(wakeup_.get(), &wakeups);
        break;
      case Source::kListener:
      case Source::kCaller:
        hear_callers();
        break;
      case Source::kKnock:
        hear_knock(rank);
        break;
      case Source::kLink:
      case Source::kProcess:
        read_link(rank, source == Source::kProcess);
        break;
    }
  }
  if (Clock::now() < next_tick_) return;
  next_tick_ = Clock::now() + kPollInterval;
  tell_users([](User& user) { user.on_tick(); });
}

Mesh::Peer& Mesh::peer_of(int64_t rank) {
  const std::lock_guard lock(mutex_);
  return want(rank, Millis(0));
}

void Mesh::dial_those_due() {
  std::unique_lock lock(mutex_);
  const Ranks undialed(undialed_.begin(), undialed_.end());
  lock.unlock();
  for (const int64_t rank : undialed) {
    Peer& peer = peer_of(rank);
    const Card& card = topology_.card(rank);
    const Card& mine = topology_.card(rank_);
    if (!std::exchange(peer.looked_for_process, true) && !peer.fate && !card.pid_space.empty() &&
        card.pid_space == mine.pid_space && card.pid != mine.pid) {
      const auto descriptor = static_cast<int>(syscall(SYS_pidfd_open, card.pid, 0));
      if (descriptor >= 0 || errno == EMFILE) {
        peer.process = Fd(descriptor, "watch a process");
        watch(EPOLL_CTL_ADD, peer.process, Source::kProcess, rank, false);
      } else if (errno == ESRCH) {
        read_link(rank, true);
      }
    }
    const bool is_settled = peer.fate || peer.link.socket();
    if (!is_settled && Clock::now() < peer.dial_at) continue;
    lock.lock();
    undialed_.erase(rank);
    lock.unlock();
    if (!is_settled) dial(rank, peer);
  }
}

void Mesh::dial(int64_t rank, Peer& peer) {
  Fd socket = start_connecting(topology_.address_of(rank, rank_));
  if (!socket) {
    const int error_number = errno;
    // A host's ranks stop listening once they have made their links.
    hear_callers();
    if (!peer.link.socket()) end_link(rank, error_number);
  } else if (rank < rank_) {
    set_link(rank, std::move(socket));
  } else {
    peer.knock.set_socket(std::move(socket));
    peer.knock.outbox() = greeting(topology_.card(rank), rank_);
    watch(EPOLL_CTL_ADD, peer.knock.socket(), Source::kKnock, rank, true);
  }
}

void Mesh::hear_callers() {
  for (const Fd* listener : {&unix_listener_, &tcp_listener_}) {
    while (Fd socket = *listener ? accept_from(*listener) : Fd()) {
      const int number = socket.get();
      watch(EPOLL_CTL_ADD, socket, Source::kCaller, 0, false);
      callers_[number] = {std::move(socket), {}, Clock::now()};
      if (hear(callers_[number])) callers_.erase(number);
    }
  }
  for (auto place = callers_.begin(); place != callers_.end();) {
    place = hear(place->second) ? callers_.erase(place) : std::next(place);
  }
}

// Returns whether we are done with the caller, as a peer or as a stranger.
bool Mesh::hear(Caller& caller) {
  constexpr std::chrono::minutes kPatience{1};
  const Card& mine = topology_.card(rank_);
  const size_t full_size = greeting(mine, 0).size();
  std::string part(full_size - caller.greeting.size(), '\0');
  const ssize_t got = recv(caller.socket.get(), part.data(), part.size(), 0);
  const bool is_open = got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
  if (got > 0) caller.greeting.append(part, 0, got);
  const bool is_whole = caller.greeting.size() == full_size;
  if (is_open && !is_whole && Clock::now() - caller.since < kPatience) return false;

  unwatch(caller.socket);
  const int64_t rank = is_whole ? Reader(caller.greeting.substr(full_size - 8)).number() : -1;
  if (rank < 0 || rank >= topology_.size() || rank == rank_) return true;
  if (caller.greeting != greeting(mine, rank)) return true;
  Peer& peer = peer_of(rank);
  if (peer.fate) return true;
  if (rank > rank_ && !peer.link.socket()) {
    set_link(rank, std::move(caller.socket));
  } else if (rank < rank_ && !peer.knock.socket()) {
    // Held until the other end has its link, since closing it says that none will come.
    peer.knock.set_socket(std::move(caller.socket));
    watch(EPOLL_CTL_ADD, peer.knock.socket(), Source::kKnock, rank, false);
  }
  return true;
}

void Mesh::set_link(int64_t rank, Fd socket) {
  Peer& peer = peer_of(rank);
  if (rank > rank_) {
    unwatch(peer.knock.socket());
    peer.knock = Channel();
  }
  const std::lock_guard lock(mutex_);
  watch(EPOLL_CTL_ADD, socket, Source::kLink, rank, false);
  peer.link.set_socket(std::move(socket));
  flush(rank, peer);
  if (topology_.share_host(rank, rank_) && --unlinked_locals_ == 0) {
    unwatch(unix_listener_);
    unix_listener_ = Fd();
  }
  next_tick_ = {};
}

void Mesh::hear_knock(int64_t rank) {
  Peer& peer = peer_of(rank);
  if (!peer.knock.socket()) return;
  peer.knock.flush();
  watch(EPOLL_CTL_MOD, peer.knock.socket(), Source::kKnock, rank, peer.knock.unsent() > 0);
  peer.knock.receive();
  if (!peer.knock.ending()) return;
  const int error_number = cause_of_end(peer.knock);
  unwatch(peer.knock.socket());
  peer.knock = Channel();
  if (rank < rank_) return;
  hear_callers();
  if (!peer.link.socket()) end_link(rank, error_number);
}

void Mesh::read_link(int64_t rank, bool process_ended) {
  Peer& peer = peer_of(rank);
  if (process_ended) hear_callers();
  if (peer.fate) return;
  Channel& link = peer.link;
  if (const std::lock_guard lock(mutex_); peer.link_is_backed_up) flush(rank, peer);
  while (link.socket() && link.receive() && process_ended) {
  }
  for (FrameHeader header{}; link.unread().size() >= sizeof header;) {
    std::memcpy(&header, link.unread().data(), sizeof header);
    if (link.unread().size() - sizeof header < header.size) break;
    Message message{static_cast<Topic>(header.topic),
                    std::string(link.unread().substr(sizeof header, header.size)),
                    header.has_attachment != 0 ? link.take_attachment() : Fd()};
    link.consume(sizeof header + header.size);
    const std::lock_guard lock(users_mutex_);
    if (users_.contains(header.id)) users_.at(header.id)->on_message(rank, std::move(message));
  }
  if (!link.ending() && !process_ended) return;
  std::unique_lock lock(mutex_);
  const int error_number = process_ended ? 0 : cause_of_end(link);
  lock.unlock();
  end_link(rank, error_number);
}

void Mesh::end_link(int64_t rank, int error_number) {
  Peer& peer = peer_of(rank);
  const std::string fate = describe_fate(error_number, topology_.address_of(rank, rank_));
  for (const Fd* descriptor :
       {&peer.link.socket(), &peer.knock.socket(), &std::as_const(peer.process)}) {
    unwatch(*descriptor);
  }
  std::unique_lock lock(mutex_);
  peer = Peer();
  peer.fate = fate;
  lock.unlock();
  tell_users([&](User& user) { user.on_link_end(rank, fate); });
}

void Mesh::tell_users(const std::function<void(User&)>& tell) {
  const std::lock_guard lock(users_mutex_);
  for (auto place = users_.begin(); place != users_.end();) {
    const auto [id, user] = *place;
    tell(*user);
    place = users_.upper_bound(id);
  }
}

// A call returns only once its messages have left, so this waits for nothing but farewells. A peer
// that misses one says that this rank died.
void Mesh::close_links() {
  Deadline patience(2 * kPollInterval);
  const std::lock_guard lock(mutex_);
  for (auto& [rank, peer] : peers_) {
    for (peer.link.flush(); peer.link.socket() && peer.link.unsent() > 0 && !patience.expired();
         peer.link.flush()) {
      std::this_thread::sleep_for(Millis(1));
    }
    peer = Peer();
  }
  callers_.clear();
  unix_listener_ = Fd();
  if (keeps_port_ && tcp_listener_) {
    auto kept = ProcessWide<KeptPorts>::lock();
    kept->listeners.push_back(std::move(tcp_listener_));
    if (kept->listeners.size() > KeptPorts::kMost) kept->listeners.pop_front();
  }
  tcp_listener_ = Fd();
}

}  // namespace ddpffi
