#include "links/mesh.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/poll.h"
#include "base/process.h"
#include "base/wire.h"
#include "links/frame.h"
#include "net/socket.h"

namespace ddpffi {
namespace {

// The first bytes on every connection. A connect request has the least number that will do.
std::string greeting(const PeerInfo& to, int64_t from, int64_t link_number) {
  return encode(from) + encode(link_number) + encode(to.secret);
}

std::string describe_end(int error_number, const SocketAddress& address, const Key* key) {
  if (error_number == Tls::kRejected && key != nullptr) {
    return concat("at ", address.host(), " has another key. ", key->advice());
  }
  const bool refused = error_number == ECONNREFUSED;
  if (error_number == 0 || error_number == ECONNRESET || error_number == EPIPE ||
      (refused && address.family() == AF_UNIX)) {
    return "died, or exited without closing the group";
  }
  return concat(refused ? "has exited, or " : "", describe_unreachable(address, error_number));
}

// The kernel reports a failed connect to whichever of recv and send is called first.
int cause_of_end(const Channel& channel) {
  const int reading = channel.ending().value_or(0);
  return reading != 0 ? reading : channel.send_error();
}

}  // namespace

Mesh::Mesh(int64_t rank, Topology topology, Fd unix_listener, Fd tcp_listener,
           std::shared_ptr<Key> key, VoteLog vote_log)
    : rank_(rank),
      topology_(std::move(topology)),
      key_(std::move(key)),
      vote_log_(std::move(vote_log)),
      epoll_(epoll_create1(EPOLL_CLOEXEC), "poll the links"),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "poll the links"),
      tcp_listener_(std::move(tcp_listener)),
      pending_(
          topology_.size(), [this](PendingConnection& pending) { return read_greeting(pending); },
          [this](const Fd& socket) { epoll_remove(socket); }) {
  for (int64_t other = 0; other < topology_.size(); ++other) {
    if (other != rank && topology_.share_host(other, rank)) ++unlinked_locals_;
  }
  if (unlinked_locals_ > 0) unix_listener_ = std::move(unix_listener);
  epoll_control(EPOLL_CTL_ADD, wakeup_, Source::kWakeup, 0, false);
  for (const Fd* listener : {&unix_listener_, &tcp_listener_}) {
    if (*listener) epoll_control(EPOLL_CTL_ADD, *listener, Source::kListener, 0, false);
  }
}

void Mesh::attach(uint64_t id, uint64_t lineage, User& user) {
  const std::lock_guard users_lock(users_mutex_);
  if (topology_.size() > 1 && !stopping_ && !thread_.joinable()) {
    thread_ = start_library_thread("ddpffi-mesh", [self = shared_from_this()] { self->serve(); });
  }
  users_[id] = &user;
  ++mailboxes_[lineage].users;
  std::map<int64_t, std::string> end_reasons;
  for (const std::lock_guard lock(mutex_); const auto& [rank, peer] : peers_) {
    if (peer.end_reason) end_reasons[rank] = *peer.end_reason;
  }
  for (const auto& [rank, end_reason] : end_reasons) user.on_link_end(rank, end_reason);
}

void Mesh::detach(uint64_t id, uint64_t lineage) {
  std::unique_lock lock(users_mutex_);
  if (users_.erase(id) == 0) return;
  if (--mailboxes_[lineage].users == 0) mailboxes_.erase(lineage);
  if (!users_.empty() || stopping_.exchange(true)) return;
  lock.unlock();
  wake();
  finish_thread(thread_);
}

std::map<int64_t, std::string> Mesh::take_membership_messages(uint64_t lineage) {
  const std::lock_guard lock(users_mutex_);
  if (!mailboxes_.contains(lineage)) return {};
  return std::exchange(mailboxes_[lineage].newest, {});
}

Mesh::Peer& Mesh::want(int64_t peer, Millis dial_delay) {
  const auto [place, is_new] = peers_.try_emplace(peer);
  if (is_new) {
    place->second.dial_at = Clock::now() + (peer < rank_ ? Millis(0) : dial_delay);
    // The greeting must come first, and messages may be queued before there is a socket.
    if (peer < rank_) place->second.link.outbox() = greeting(topology_.info(peer), rank_, 0);
    undialed_.insert(peer);
    wake();
  }
  return place->second;
}

void Mesh::expect(const Ranks& peers) {
  // Four are for shared memory and pending connections. A local peer needs a socket and a pidfd.
  int64_t needed = 4;
  const std::lock_guard lock(mutex_);
  for (const int64_t peer : peers) {
    if (!peers_.contains(peer)) needed += topology_.share_host(peer, rank_) ? 2 : 1;
  }
  require_spare_descriptors(needed, "linking the ranks");
  // Connect requests are delayed, because most peers connect by themselves once they get a core.
  for (const int64_t peer : peers) want(peer, Millis(300 + 20 * std::ssize(peers)));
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
  return peers_.contains(peer) && peers_.at(peer).end_reason;
}

Micros Mesh::longest_round_trip() {
  const std::lock_guard lock(mutex_);
  Micros longest{0};
  for (const auto& [rank, peer] : peers_) {
    longest = std::max(longest, least_round_trip(peer.link.socket()));
  }
  return longest;
}

int64_t Mesh::link_failures(int64_t peer) {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer) ? peers_.at(peer).failures : 0;
}

void Mesh::relink(int64_t peer) {
  if (topology_.share_host(peer, rank_) || !has_link_ended(peer)) return;
  const std::lock_guard lock(mutex_);
  to_relink_.insert(peer);
  wake();
}

uint64_t Mesh::send(int64_t rank, uint64_t id, Topic topic, Parts body, Flush when,
                    int attachment) {
  const std::lock_guard lock(mutex_);
  Peer& peer = want(rank, Millis(0));
  if (peer.end_reason) return 0;
  put_frame(peer.link, id, topic, body, attachment);
  if (delayed_ack_ == rank && when == kNow) delayed_ack_.reset();
  if (topic != Topic::kAck) {
    peer.ack_delay.note_other_message();
  } else if (peer.ack_delay.note_ack() && link_poller_.is_borrowed() && !delayed_ack_) {
    delayed_ack_ = rank;
  }
  if (!peer.link_is_backed_up && when == kNow) flush(rank, peer, delayed_ack_ == rank);
  return peer.link.unsent() == 0 ? 0
                                 : peer.earlier_bytes + peer.link.flushed() + peer.link.unsent();
}

bool Mesh::has_sent(int64_t rank, uint64_t mark) {
  if (mark == 0) return true;
  const std::lock_guard lock(mutex_);
  const Peer& peer = want(rank, Millis(0));
  return peer.end_reason || peer.earlier_bytes + peer.link.flushed() >= mark;
}

void Mesh::wake() { eventfd_write(wakeup_.get(), 1); }

void Mesh::push_delayed_ack() {
  const std::lock_guard lock(mutex_);
  if (const auto rank = std::exchange(delayed_ack_, std::nullopt)) peers_.at(*rank).link.push();
}

void Mesh::stop_polling() {
  link_poller_.give_back();
  push_delayed_ack();
}

void Mesh::flush(int64_t rank, Peer& peer, bool more_follows) {
  if (!peer.link.socket()) return;
  peer.link.flush(more_follows);
  const bool backed_up = peer.link.is_backed_up();
  if (std::exchange(peer.link_is_backed_up, backed_up) == backed_up) return;
  epoll_control(EPOLL_CTL_MOD, peer.link.socket(), Source::kLink, rank, backed_up);
}

void Mesh::epoll_control(int operation, const Fd& descriptor, Source source, int64_t number,
                         bool writing) {
  epoll_event event{writing ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    {.u64 = static_cast<uint64_t>(number) << 8 | static_cast<uint8_t>(source)}};
  const Fd& epoll = source == Source::kLink ? link_poller_.epoll() : epoll_;
  if (epoll_ctl(epoll.get(), operation, descriptor.get(), &event) != 0) fail_errno("poll a link");
}

// Closing a descriptor does not remove it from epoll while a forked child has a copy.
void Mesh::epoll_remove(const Fd& descriptor) {
  for (const Fd* epoll : {&epoll_, &link_poller_.epoll()}) {
    if (!descriptor || epoll_ctl(epoll->get(), EPOLL_CTL_DEL, descriptor.get(), nullptr) == 0)
      return;
  }
}

void Mesh::serve() {
  while (!stopping_) {
    try {
      poll_once();
    } catch (...) {
      report_error();
      std::this_thread::sleep_for(kPollInterval);
    }
  }
  close_links();
}

void Mesh::report_error() {
  tell_users([error = current_error()](User& user) {
    user.on_mesh_error(error);
    // Pending sends and receives fail only in on_tick, which a lasting error would never reach.
    user.on_tick();
  });
}

bool Mesh::poll_until(uint64_t id, const std::function<bool()>& is_done) {
  // About the round trip of a local network, and the time that a peer takes to wake.
  constexpr Micros kLongestSpin{300};
  const auto read = [&] {
    push_delayed_ack();
    const std::unique_lock lock(users_mutex_, std::try_to_lock);
    // While the caller is attached, no user's method can end the mesh's thread and wait for it.
    if (lock && users_.contains(id)) {
      const AsLibraryThread no_runtime;
      link_poller_.borrow();
      const bool was_tick_due = next_tick_ == Clock::time_point();
      try {
        read_ready_links();
      } catch (...) {
        report_error();
      }
      if (!was_tick_due && next_tick_ == Clock::time_point()) wake();
    }
  };
  const bool has_ended =
      is_done() || spinning_.spin(kLongestSpin, [&] { return read(), is_done(); });
  if (!has_ended || sleepers_ > 0) stop_polling();
  return has_ended;
}

void Mesh::read_ready_links() {
  std::array<epoll_event, 64> events;  // Filled by the poller.
  for (const epoll_event& event : link_poller_.poll(events)) {
    read_link(static_cast<int64_t>(event.data.u64 >> 8), false);
  }
}

void Mesh::poll_once() {
  std::unique_lock lock(users_mutex_);
  dial_those_due();
  std::array<epoll_event, 64> events;  // Filled by epoll_wait.
  const auto until_tick = std::chrono::ceil<Millis>(next_tick_ - Clock::now());
  lock.unlock();
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(),
                               static_cast<int>(std::max(until_tick, Millis(0)).count()));
  lock.lock();
  for (int i = 0; i < count; ++i) {
    const auto rank = static_cast<int64_t>(events[i].data.u64 >> 8);
    const auto source = static_cast<Source>(events[i].data.u64 & 0xff);
    if (source == Source::kWakeup || source == Source::kConnectRequest ||
        source == Source::kProcess) {
      next_tick_ = {};
    }
    eventfd_t wakeups = 0;
    switch (source) {
      case Source::kWakeup:
        eventfd_read(wakeup_.get(), &wakeups);
        break;
      case Source::kListener:
        accept_from_listener(unix_listener_);
        accept_from_listener(tcp_listener_);
        break;
      case Source::kPendingConnection:
        pending_.examine(static_cast<int>(rank));
        break;
      case Source::kConnectRequest:
        read_connect_request(rank);
        break;
      case Source::kLinksTimer:
        link_poller_.on_timer();
        push_delayed_ack();
        break;
      case Source::kLinks:
      case Source::kLink:
        read_ready_links();
        break;
      case Source::kProcess:
        read_link(rank, true);
        break;
    }
  }
  if (Clock::now() < next_tick_) return;
  next_tick_ = Clock::now() + kPollInterval;
  if (Clock::now() >= next_examination_) {
    next_examination_ = next_tick_;
    pending_.examine_all();
    end_silent_links();
  }
  tell_users([](User& user) { user.on_tick(); });
}

// Its reading of the clock also keeps running_time() going while no call waits.
void Mesh::end_silent_links() {
  if (!next_look_at_hosts_.expired()) return;
  next_look_at_hosts_ = Deadline(next_look_at_hosts_.timeout());
  Ranks silent;
  for (const std::lock_guard lock(mutex_); const auto& [rank, peer] : peers_) {
    const Fd& socket = (peer.link.socket() ? peer.link : peer.connect_request).socket();
    if (socket && !topology_.share_host(rank, rank_) && is_host_silent(socket, peer.dialed_at)) {
      silent.push_back(rank);
    }
  }
  for (const int64_t rank : silent) end_link(rank, ETIMEDOUT);
}

Mesh::Peer& Mesh::peer_of(int64_t rank) {
  const std::lock_guard lock(mutex_);
  return want(rank, Millis(0));
}

void Mesh::dial_those_due() {
  std::unique_lock lock(mutex_);
  const std::set<int64_t> to_relink = std::exchange(to_relink_, {});
  lock.unlock();
  for (const int64_t rank : to_relink) {
    if (const Peer& peer = peer_of(rank); peer.end_reason) start_link(rank, peer.link_number + 1);
  }
  lock.lock();
  const Ranks undialed(undialed_.begin(), undialed_.end());
  lock.unlock();
  for (const int64_t rank : undialed) {
    Peer& peer = peer_of(rank);
    const PeerInfo& info = topology_.info(rank);
    const PeerInfo& mine = topology_.info(rank_);
    if (!std::exchange(peer.looked_for_process, true) && !peer.end_reason &&
        !info.pid_space.empty() && info.pid_space == mine.pid_space &&
        info.network == mine.network && info.pid != mine.pid) {
      const auto descriptor = static_cast<int>(syscall(SYS_pidfd_open, info.pid, 0));
      if (descriptor >= 0 || errno == EMFILE) {
        peer.process = Fd(descriptor, "open a peer's pidfd");
        epoll_control(EPOLL_CTL_ADD, peer.process, Source::kProcess, rank, false);
      } else if (errno == ESRCH) {
        read_link(rank, true);
      }
    }
    const bool is_settled = peer.end_reason || peer.link.socket();
    if (!is_settled && Clock::now() < peer.dial_at) continue;
    lock.lock();
    undialed_.erase(rank);
    lock.unlock();
    if (!is_settled) dial(rank, peer);
  }
}

void Mesh::dial(int64_t rank, Peer& peer) {
  peer.dialed_at = running_time();
  Fd socket = start_connecting(topology_.address_of(rank, rank_));
  if (!socket && errno == EAGAIN) {
    // The peer's backlog is full, so try again in the next round.
    const std::lock_guard lock(mutex_);
    undialed_.insert(rank);
    return;
  }
  if (!socket) {
    const int error_number = errno;
    // A rank closes its Unix listener once it has all its local links, so ours may be waiting.
    accept_connections();
    if (!peer.link.socket()) end_link(rank, error_number);
    return;
  }
  const bool is_tcp = !topology_.share_host(rank, rank_);
  Channel channel = open_channel(std::move(socket), is_tcp, Tls::Role::kClient);
  if (rank < rank_) {
    set_link(rank, std::move(channel));
  } else {
    peer.connect_request = std::move(channel);
    peer.connect_request.outbox() = greeting(topology_.info(rank), rank_, peer.link_number);
    epoll_control(EPOLL_CTL_ADD, peer.connect_request.socket(), Source::kConnectRequest, rank,
                  true);
  }
}

// The peer's last link must have ended.
void Mesh::start_link(int64_t rank, int64_t link_number) {
  const std::lock_guard lock(mutex_);
  Peer& peer = peers_.at(rank);
  peer.end_reason.reset();
  peer.link_number = link_number;
  if (rank < rank_) peer.link.outbox() = greeting(topology_.info(rank), rank_, link_number);
  undialed_.insert(rank);
  wake();
}

Channel Mesh::open_channel(Fd socket, bool is_tcp, Tls::Role role) const {
  Channel channel(std::move(socket));
  if (is_tcp && key_) channel.use(key_->start_tls(role));
  return channel;
}

void Mesh::accept_connections() {
  accept_from_listener(unix_listener_);
  accept_from_listener(tcp_listener_);
  pending_.examine_all();
}

void Mesh::accept_from_listener(const Fd& listener) {
  // The limit lets the links be read even while strangers connect without end.
  for (int64_t left = 64 + topology_.size(); left > 0 && listener; --left) {
    Fd socket = accept_from(listener);
    if (!socket) return;
    const bool is_tcp = &listener == &tcp_listener_;
    const auto address = is_tcp ? SocketAddress::peer_of(socket) : std::nullopt;
    // A peer that has reset the connection may have sent messages before that.
    std::string host = address ? address->host() : is_tcp ? "unknown" : "";
    PendingConnection pending{open_channel(std::move(socket), is_tcp, Tls::Role::kServer),
                              std::move(host)};
    const Fd& added = pending.channel.socket();
    epoll_control(EPOLL_CTL_ADD, added, Source::kPendingConnection, added.get(), false);
    pending_.add(std::move(pending));
  }
}

// Returns false while more of the greeting may still come. Otherwise the connection has been taken
// for a peer, or is to be closed.
bool Mesh::read_greeting(PendingConnection& pending) {
  const PeerInfo& mine = topology_.info(rank_);
  const size_t size = greeting(mine, 0, 0).size();
  Channel& channel = pending.channel;
  if (channel.unread().size() < size) return false;
  const std::string heard(channel.unread().substr(0, size));
  channel.consume(size);
  epoll_remove(channel.socket());
  // Only the numbers are decoded, because a stranger's bytes need not be a valid greeting.
  Reader numbers(heard);
  const auto rank = numbers.read<int64_t>();
  const auto link_number = numbers.read<int64_t>();
  if (rank < 0 || rank >= topology_.size() || rank == rank_) return true;
  if (heard != greeting(mine, rank, link_number)) return true;
  Peer& peer = peer_of(rank);
  if (link_number > peer.link_number) {
    // The peer has seen an end that may never reach us.
    if (!peer.end_reason) end_link(rank, ECONNRESET);
    start_link(rank, link_number);
  }
  if (peer.end_reason || (rank > rank_ && link_number < peer.link_number)) return true;
  if (rank > rank_ && !peer.link.socket()) {
    set_link(rank, std::move(channel));
    // Messages may have been read together with the greeting.
    read_link(rank, false);
  } else if (rank < rank_ && !peer.connect_request.socket()) {
    // Keep the request open until the peer has its link: the peer takes a close to mean our death.
    peer.connect_request = std::move(channel);
    epoll_control(EPOLL_CTL_ADD, peer.connect_request.socket(), Source::kConnectRequest, rank,
                  false);
  }
  return true;
}

void Mesh::set_link(int64_t rank, Channel channel) {
  Peer& peer = peer_of(rank);
  if (rank > rank_) {
    epoll_remove(peer.connect_request.socket());
    peer.connect_request = Channel();
  }
  const std::lock_guard lock(mutex_);
  epoll_control(EPOLL_CTL_ADD, channel.socket(), Source::kLink, rank, false);
  peer.link.adopt(std::move(channel));
  flush(rank, peer);
  if (topology_.share_host(rank, rank_) && --unlinked_locals_ == 0) {
    epoll_remove(unix_listener_);
    unix_listener_ = Fd();
  }
  next_tick_ = {};
}

void Mesh::read_connect_request(int64_t rank) {
  Peer& peer = peer_of(rank);
  if (!peer.connect_request.socket()) return;
  peer.connect_request.receive();
  peer.connect_request.flush();
  epoll_control(EPOLL_CTL_MOD, peer.connect_request.socket(), Source::kConnectRequest, rank,
                peer.connect_request.is_backed_up());
  if (!peer.connect_request.ending()) return;
  const int error_number = cause_of_end(peer.connect_request);
  const std::string reply(peer.connect_request.unread());
  epoll_remove(peer.connect_request.socket());
  peer.connect_request = Channel();
  if (rank < rank_) return;
  accept_connections();
  if (peer.link.socket()) return;
  if (reply.size() != encode(int64_t{}).size()) return end_link(rank, error_number);
  const auto their_error = static_cast<int>(decode<int64_t>(reply));
  end_link(rank, "says that this rank " +
                     describe_unreachable(topology_.address_of(rank_, rank), their_error));
}

void Mesh::read_link(int64_t rank, bool process_ended) {
  Peer& peer = peer_of(rank);
  if (process_ended) accept_connections();
  if (peer.end_reason) return;
  Channel& link = peer.link;
  const bool was_shaking_hands = link.is_shaking_hands();
  while (link.socket() && link.receive() && process_ended) {
  }
  if (const std::lock_guard lock(mutex_); peer.link_is_backed_up || was_shaking_hands) {
    flush(rank, peer);
    // Senders wait for a tick to learn that their messages have left.
    next_tick_ = {};
  }
  while (std::optional<Frame> frame = take_frame(link)) {
    auto& [id, message] = *frame;
    const std::lock_guard lock(users_mutex_);
    if (message.topic != Topic::kMembership) {
      if (users_.contains(id)) users_.at(id)->on_message(rank, std::move(message));
    } else if (mailboxes_.contains(id)) {
      mailboxes_[id].newest[rank] = std::move(message.body);
      next_tick_ = {};
    }
  }
  if (!link.ending() && !process_ended) return;
  std::unique_lock lock(mutex_);
  const int error_number = process_ended ? 0 : cause_of_end(link);
  lock.unlock();
  end_link(rank, error_number);
}

void Mesh::end_link(int64_t rank, int error_number) {
  Peer& peer = peer_of(rank);
  // A peer that had asked for the link would otherwise take the end of its request for our death.
  if (rank < rank_ && may_be_blocked(error_number)) {
    peer.connect_request.outbox() = encode(int64_t{error_number});
    peer.connect_request.flush();
  }
  end_link(rank, describe_end(error_number, topology_.address_of(rank, rank_), key_.get()));
}

void Mesh::end_link(int64_t rank, const std::string& end_reason) {
  Peer& peer = peer_of(rank);
  for (const Fd* descriptor :
       {&peer.link.socket(), &peer.connect_request.socket(), &std::as_const(peer.process)}) {
    epoll_remove(*descriptor);
  }
  std::unique_lock lock(mutex_);
  Peer ended;
  ended.end_reason = end_reason;
  ended.link_number = peer.link_number;
  ended.failures = peer.failures + 1;
  ended.earlier_bytes = peer.earlier_bytes + peer.link.flushed() + peer.link.unsent();
  peer = std::move(ended);
  lock.unlock();
  next_tick_ = {};
  tell_users([&](User& user) { user.on_link_end(rank, end_reason); });
}

void Mesh::tell_users(const std::function<void(User&)>& tell) {
  const std::lock_guard lock(users_mutex_);
  for (auto place = users_.begin(); place != users_.end();) {
    const auto [id, user] = *place;
    tell(*user);
    place = users_.upper_bound(id);
  }
}

// A call returns only once its messages have left, so only departure notices can still be unsent. A
// peer that misses one reports that this rank died.
void Mesh::close_links() {
  Deadline deadline(2 * kPollInterval);
  const std::lock_guard users_lock(users_mutex_);
  const std::lock_guard lock(mutex_);
  for (auto& [rank, peer] : peers_) {
    ddpffi::poll_until(deadline, [&link = peer.link] {
      if (link.is_shaking_hands()) link.receive();
      link.flush();
      return !link.socket() || link.unsent() == 0;
    });
    peer = Peer();
  }
  pending_.clear();
  unix_listener_ = Fd();
  tcp_listener_ = Fd();
}

}  // namespace ddpffi
