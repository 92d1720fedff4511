#include "store/server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <condition_variable>

#include "base/error.h"
#include "base/process.h"
#include "net/socket.h"
#include "store/admission.h"
#include "store/service.h"

namespace ddpffi::tcp {
namespace {

// A client that was just told of its key has this long to fetch it before the server ends.
constexpr Millis kTimeToFetch{250};
constexpr Millis kTimeToLeave{1000};
// A client gets no more answers until it has taken these.
constexpr size_t kMaxUnsentBytes = size_t{1} << 20;
// How many clients may be in their handshakes at once. Any beyond that have to connect again.
constexpr int64_t kExpectedHandshakes = 448;
// The limit lets the clients be served even while strangers connect without end.
constexpr int kMaxAcceptedAtOnce = 64;

}  // namespace

// The sockets, on the server's thread.
class EventLoop {
 public:
  EventLoop(Fd listener, const Fd& wakeup, Admission& admission)
      : listener_(std::move(listener)), wakeup_(wakeup), admission_(admission) {
    epoll_control(EPOLL_CTL_ADD, listener_, EPOLLIN);
    epoll_control(EPOLL_CTL_ADD, wakeup_, EPOLLIN);
  }

  // Closing is not enough while a child that was forked a moment ago still has the descriptor.
  ~EventLoop() { shutdown(listener_.get(), SHUT_RDWR); }

  bool has_clients() const {
    return std::ranges::any_of(clients_, [](const auto& entry) { return entry.second.validated; });
  }
  bool owes_values() const { return Clock::now() < last_wake_ + kTimeToFetch && has_clients(); }

  std::optional<Error> take_exhaustion() { return std::exchange(exhaustion_, std::nullopt); }

  void poll_once(int timeout_ms) {
    if (timeout_ms < 0 && !pending_.empty()) timeout_ms = kPollInterval.count();
    std::array<epoll_event, 64> events{};
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    for (int i = 0; i < count; ++i) {
      const int descriptor = events[i].data.fd;
      if (descriptor == listener_.get()) {
        // With one at a time, each would wait for a request of every client that is already there.
        for (int left = kMaxAcceptedAtOnce; left > 0 && accept_client();) --left;
      } else if (descriptor == wakeup_.get()) {
        eventfd_t wakeups = 0;
        eventfd_read(descriptor, &wakeups);
      } else if (clients_.contains(descriptor)) {
        serve(descriptor);
      } else {
        pending_.examine(descriptor);
      }
    }
    if (pending_.empty() || Clock::now() < next_examination_) return;
    next_examination_ = Clock::now() + kPollInterval;
    pending_.examine_all();
  }

 private:
  void epoll_control(int operation, const Fd& socket, uint32_t events) {
    epoll_event event{events, {.fd = socket.get()}};
    if (epoll_ctl(epoll_.get(), operation, socket.get(), &event) != 0) fail_errno("poll a socket");
  }

  // Returns whether another may be accepted at once.
  bool accept_client() {
    // Clients get a quarter of the descriptors, and the rest are for this process's own rank.
    // Exceed that only if no client has left for a while, since clients of a large job soon
    // disconnect.
    const int64_t clients = std::ssize(clients_) + pending_.count_of_own_user();
    if (clients >= descriptor_limit() / 4 && Clock::now() < last_change_ + kTimeToLeave) {
      std::this_thread::sleep_for(Millis(1));
      return false;
    }
    try {
      Fd socket = accept_from(listener_);
      auto client = socket ? admission_.receive(std::move(socket)) : std::nullopt;
      if (!client) return false;
      epoll_control(EPOLL_CTL_ADD, client->channel.socket(), EPOLLIN);
      if (clients < descriptor_limit() / 4) last_change_ = Clock::now();
      pending_.add(std::move(*client));
      // Otherwise the next ones might displace those whose handshakes are under way.
      return pending_.has_ample_room();
    } catch (...) {
      refuse_client(current_error());
      return false;
    }
  }

  bool admit_or_refuse(PendingConnection& pending) {
    const Verdict verdict = admission_.judge(pending);
    if (auto refusal = admission_.take_refusal()) service_.set_note(wire::kRefusalNote, *refusal);
    if (verdict == Verdict::kUndecided || verdict == Verdict::kRefused) {
      return verdict == Verdict::kRefused;
    }
    const int descriptor = pending.channel.socket().get();
    clients_.emplace(descriptor, Client{std::move(pending.channel), verdict == Verdict::kAllKeys});
    serve(descriptor);
    return true;
  }

  void epoll_remove(const Fd& socket) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  }

  void refuse_client(const Error& cause) {
    exhaustion_ =
        system_error(cause.fields().error_number,
                     {"the store's server needs a file descriptor for each client, and has ",
                      clients_.size(), " clients: ", cause.text()});
    reserve_ = Fd();
    try {
      Channel refused(accept_from(listener_));
      service_.set_note(wire::kNoRoomNote, concat(++refused_for_room_));
      service_.set_note(wire::kRefusalNote, "a client: " + std::string(exhaustion_->what()));
      refused.outbox() = wire::kNoRoom;
      refused.flush();
      refused = Channel();
      reserve_ = make_reserve();
    } catch (const Error&) {
      // Another thread took the descriptor. The client stays in the queue, so do not spin on it.
      std::this_thread::sleep_for(Millis(10));
    }
  }

  static Fd make_reserve() { return {eventfd(0, EFD_CLOEXEC), "start the store's server"}; }

  void serve(int descriptor) {
    Client& client = clients_.at(descriptor);
    bool stays = false;
    try {
      if (client.channel.unsent() == 0) client.channel.receive();
      for (bool more = true; more;) {
        while (client.channel.unsent() < kMaxUnsentBytes && more) {
          more = service_.answer_next(client);
        }
        flush(client);
        more = more && !client.backed_up;
      }
      stays = !client.channel.ending();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): hanging up is the refusal.
    }
    for (Client* woken : service_.take_woken()) {
      last_wake_ = Clock::now();
      flush(*woken);
    }
    if (stays) return;
    service_.cancel_wait(client);
    epoll_remove(client.channel.socket());
    clients_.erase(descriptor);
    last_change_ = Clock::now();
  }

  void flush(Client& client) {
    client.channel.flush();
    const bool backed_up = client.channel.is_backed_up();
    if (std::exchange(client.backed_up, backed_up) == backed_up) return;
    epoll_control(EPOLL_CTL_MOD, client.channel.socket(), backed_up ? EPOLLOUT : EPOLLIN);
  }

  Fd epoll_{epoll_create1(EPOLL_CLOEXEC), "start the store's server"};
  std::unordered_map<int, Client> clients_;
  Fd listener_;
  const Fd& wakeup_;
  Admission& admission_;
  PendingConnections pending_{
      kExpectedHandshakes, [this](PendingConnection& pending) { return admit_or_refuse(pending); },
      [this](const Fd& socket) { epoll_remove(socket); }};
  Clock::time_point next_examination_;
  Service service_;
  Clock::time_point last_wake_;
  Clock::time_point last_change_;
  // A spare descriptor, closed when none is left so that a client can be accepted and told so.
  Fd reserve_ = make_reserve();
  int64_t refused_for_room_ = 0;
  std::optional<Error> exhaustion_;
};

class Server {
 public:
  // It starts with one lease.
  static std::shared_ptr<Server> start(const SocketAddress& address, Tenancy tenancy,
                                       const std::shared_ptr<Key>& key, bool admits_stock_clients) {
    auto server = std::make_shared<Server>(listen_at(address, " for the store"), tenancy, key,
                                           admits_stock_clients);
    server->thread_ = start_library_thread("ddpffi-store", [server] { server->run(); });
    return server;
  }

  Server(Fd listener, Tenancy tenancy, const std::shared_ptr<Key>& key, bool admits_stock_clients)
      : address_(SocketAddress::bound_to(listener)),
        admission_(key, address_, admits_stock_clients),
        tenancy_(tenancy),
        loop_(std::make_unique<EventLoop>(std::move(listener), wakeup_, admission_)) {}
  ~Server() { finish_thread(thread_); }

  const SocketAddress& address() const { return address_; }
  void admit_stock_clients() { admission_.admit_stock_clients(); }

  void throw_if_exhausted() {
    const std::lock_guard lock(mutex_);
    if (const auto exhaustion = std::exchange(exhaustion_, std::nullopt)) throw Error(*exhaustion);
  }

  bool try_share() {
    const std::lock_guard lock(mutex_);
    if (!loop_ || tenancy_ != Tenancy::kShared) return false;
    ++leases_;
    return true;
  }

  void release() {
    std::unique_lock lock(mutex_);
    if (--leases_ == 0) await_end(lock);
  }

  // Frees the port if only clients keep the server going.
  void evict() {
    std::unique_lock lock(mutex_);
    if (leases_ > 0) return;
    tenancy_ = Tenancy::kExclusive;
    await_end(lock);
  }

 private:
  void run() {
    for (int timeout_ms = -1;;) {
      bool broken = false;
      try {
        loop_->poll_once(timeout_ms);
      } catch (const std::exception&) {
        broken = true;  // The clients report a lost store.
      }
      const std::lock_guard lock(mutex_);
      if (auto exhaustion = loop_->take_exhaustion()) exhaustion_ = std::move(exhaustion);
      timeout_ms = leases_ == 0 && tenancy_ == Tenancy::kExclusive ? 10 : -1;
      if (!broken && is_needed()) continue;
      loop_.reset();
      ended_.notify_all();
      return;
    }
  }

  bool is_needed() {
    if (leases_ > 0) return true;
    if (tenancy_ == Tenancy::kShared) return loop_->has_clients();
    if (!linger_until_) linger_until_ = Clock::now() + kTimeToFetch;
    return loop_->owes_values() && Clock::now() < *linger_until_;
  }

  void await_end(std::unique_lock<std::mutex>& lock) {
    eventfd_write(wakeup_.get(), 1);
    // Ranks mostly close together, and then the port is free by the time that we return.
    const Millis timeout = tenancy_ == Tenancy::kShared ? kPollInterval : kForever;
    if (ended_.wait_for(lock, timeout, [&] { return !loop_; })) finish_thread(thread_);
  }

  const SocketAddress address_;
  Admission admission_;
  const Fd wakeup_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "start the store's server"};
  std::mutex mutex_;
  std::condition_variable ended_;
  Tenancy tenancy_;
  int64_t leases_ = 1;
  std::optional<Error> exhaustion_;
  std::optional<Clock::time_point> linger_until_;
  std::unique_ptr<EventLoop> loop_;
  std::thread thread_;
};

namespace {

struct SharedServers {
  std::vector<std::weak_ptr<Server>> all;
  // Held from looking for a server until starting one. The lock of this struct cannot serve for
  // that: starting a server takes the lock of the descriptors, and a fork takes those two in either
  // order.
  std::mutex* starting = new std::mutex();

  void after_fork() { *this = {}; }
};

}  // namespace

ServerLease::ServerLease(const SocketAddress& address, Tenancy tenancy,
                         const std::shared_ptr<Key>& key, bool admits_stock_clients) {
  std::mutex* const starting = ProcessWide<SharedServers>::lock()->starting;
  const std::lock_guard lock(*starting);
  const auto servers = ProcessWide<SharedServers>::lock()->all;
  for (const std::weak_ptr<Server>& weak : servers) {
    const std::shared_ptr<Server> running = weak.lock();
    if (!running) continue;
    const bool same = running->address().text() == address.text();
    if (same && tenancy == Tenancy::kShared && running->try_share()) {
      server_ = running;
      return;
    }
    if (same || (address.port() != 0 && running->address().port() == address.port())) {
      running->evict();
    }
  }
  server_ = Server::start(address, tenancy, key, admits_stock_clients);
  auto shared = ProcessWide<SharedServers>::lock();
  std::erase_if(shared->all, [](const auto& server) { return server.expired(); });
  if (tenancy == Tenancy::kShared) shared->all.push_back(server_);
}

ServerLease::~ServerLease() { server_->release(); }

void ServerLease::throw_if_exhausted() const { server_->throw_if_exhausted(); }

void ServerLease::admit_stock_clients() const { server_->admit_stock_clients(); }

const SocketAddress& ServerLease::address() const { return server_->address(); }

}  // namespace ddpffi::tcp
