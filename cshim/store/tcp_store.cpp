#include "store/tcp_store.h"

#include <algorithm>

#include "base/scope_exit.h"
#include "base/warning.h"
#include "monitor/rendezvous_wait.h"
#include "net/host.h"
#include "store/connection.h"

namespace ddpffi {
namespace {

using namespace tcp;
using wire::Query;

// Counts the stores that have connected. A stock master waits on it.
constexpr char kArrivalsKey[] = "init/";

// How long one address may take to accept before the next is tried.
Millis attempt_timeout() { return std::min(connect_timeout(), Millis(5000)); }

int64_t as_number(const std::string& answer) { return wire::Reader(answer).number<int64_t>(); }

bool is_ready(const std::string& answer) { return answer.front() == wire::kReady; }

SocketAddress listening_address(const TcpOptions& options, StoreCall& call) {
  if (!options.socket_name.empty()) return SocketAddress::abstract(options.socket_name);
  if (!options.bind_address) {
    // Any other name may mean loopback here, and this machine's real address to other hosts.
    const auto numeric = SocketAddress::numeric(options.host, options.port);
    const bool loopback =
        numeric ? numeric->is_loopback() : lower_case(options.host) == "localhost";
    if (!loopback) return every_interface(options.port);
  }
  const std::string host = bare_host(options.bind_address.value_or(options.host));
  std::string problem;
  const std::vector<SocketAddress> found = resolve(host, options.port, call.gives_up(), problem);
  if (found.empty()) fail(DDP_ERROR_SYSTEM, "cannot find the address ", host, ": ", problem);
  return found.front();
}

class TcpBackend final : public StoreBackend {
 public:
  TcpBackend(TcpOptions options, const std::shared_ptr<Key>& key)
      : StoreBackend(options.timeout),
        options_(std::move(options)),
        credentials_{key, options_.join_stock, key->is_torchs()} {
    StoreCall call(options_.timeout);
    if (options_.tenancy) {
      const SocketAddress address = listening_address(options_, call);
      // Later the server's thread would have no caller to tell.
      if (!address.is_loopback()) credentials_.key->check();
      if (credentials_.key->is_torchs()) credentials_.key->prepare();
      lease_.emplace(address, *options_.tenancy, credentials_.key, options_.join_stock);
      options_.port = lease_->address().port();
    }
    server_.text = options_.socket_name.empty()
                       ? "the store at " + host_and_port(options_.host, options_.port)
                       : "the job's store";
    if (options_.rank_0_serves) server_ = {server_.text + ", which rank 0 serves", {0}};
    server_.is_in_this_process = lease_.has_value();
    connect(call);
    identify_server(call);
    const int64_t own_count = options_.is_worker || is_our_server_ ? 1 : 0;
    for (int64_t arrived = count_arrivals(own_count, call); arrived < options_.awaited_stores;) {
      if (call.expired()) {
        fail(DDP_ERROR_TIMEOUT, "timed out after ", describe(call.timeout()),
             " waiting for workers: ", arrived, " of ", options_.awaited_stores,
             " have connected to ", server_.text, explain_timeout(call));
      }
      call.pause();
      arrived = count_arrivals(0, call);
    }
  }

  void set(Entries entries, StoreCall& call) override {
    QueryBatch request;
    for (const auto& [key, value] : entries) request.ask(Query::kSet).key(key).sized(value);
    main(call)->exchange(request.ping(), call);
  }

  // Asked for a missing key, stock servers answer with an empty value or hang up, so we check
  // before. On any server we check after, in case a key has been deleted meanwhile.
  std::optional<Values> try_get(const Keys& keys, StoreCall& call) override {
    QueryBatch request;
    if (is_our_server_) {
      request.ask(Query::kGetAllOrNone).keys(keys);
    } else {
      if (!check(keys, call)) return std::nullopt;
      for (const std::string& key : keys) request.ask(Query::kGet).key(key);
    }
    Values answers = main(call)->exchange(request.ask(Query::kCheck).keys(keys), call);
    if (answers.size() != keys.size() + 1 || !is_ready(answers.back())) return std::nullopt;
    answers.pop_back();
    return answers;
  }

  int64_t add(const std::string& key, int64_t amount, StoreCall& call) override {
    if (is_our_server_) {
      const std::string held =
          ask(QueryBatch().ask(Query::kFetchAdd).key(key).number(amount), call);
      return counter_plus(key, held, amount);
    }
    prepare_stock_add(key, amount, call);
    const int64_t total =
        as_number(ask(QueryBatch().ask(Query::kAdd).key(key).number(amount), call));
    // A stock server wraps around if another client's addition came between the look and ours.
    if (int64_t before = 0; __builtin_sub_overflow(total, amount, &before)) {
      fail(DDP_ERROR_INVALID_ARGUMENT, "adding ", amount, " to the key ", quote(key),
           " overflowed 64 bits, and the server has left ", total, " in it");
    }
    return total;
  }

  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired, StoreCall& call) override {
    // A stock server would wake the key's waiters although it is still missing.
    if (!is_our_server_ && !expected.empty() && !check({key}, call)) return expected;
    return compare_set_note(key, expected, desired, call);
  }

  void append(const std::string& key, const std::string& value, StoreCall& call) override {
    ask(QueryBatch().ask(Query::kAppend).key(key).sized(value).ping(), call);
  }

  bool check(const Keys& keys, StoreCall& call) override {
    return is_ready(ask(QueryBatch().ask(Query::kCheck).keys(keys), call));
  }

  bool erase(const std::string& key, StoreCall& call) override {
    return as_number(ask(QueryBatch().ask(Query::kDelete).key(key), call)) == 1;
  }

  int64_t count(const std::string& prefix, StoreCall& call) override {
    if (prefix.empty()) {
      // Neither kArrivalsKey nor this note is one of the user's keys.
      const int64_t bookkeeping = check({std::string(wire::kJobNote)}, call) ? 2 : 1;
      return as_number(ask(QueryBatch().ask(Query::kNumKeys), call)) - bookkeeping;
    }
    const std::string start = wire::kUserMark + prefix;
    return std::ranges::count_if(main(call)->exchange(QueryBatch().ask(Query::kListKeys), call),
                                 [&](const std::string& key) { return key.starts_with(start); });
  }

  // Waits on a connection of its own, which leaves the main one free for other threads. Whatever
  // goes wrong with the server here, the caller's next query on the main one reports it.
  void sleep(const Keys& keys, StoreCall& call) override {
    try {
      std::unique_ptr<Connection> spare = take_spare(call);
      if (!spare) return call.pause(kPollInterval);
      const auto has_expired = [&] { return call.expired(); };
      if (!spare->try_exchange(QueryBatch().ask(Query::kWait).keys(keys), call, has_expired))
        return;
      const std::lock_guard lock(connections_mutex_);
      spare_ = std::move(spare);
    } catch (const Error& error) {
      if (error.code() != DDP_ERROR_PEER_LOST && error.code() != DDP_ERROR_SYSTEM) throw;
      call.pause(kPollInterval);
    }
  }

  void release_connection() override {
    if (options_.releases_connection) set_main(nullptr);
  }

  void reconnect(StoreCall& call) override {
    const auto ended = open_main();
    if (!ended || !ended->has_ended() || Clock::now() < next_reconnection_.load()) return;
    const Clock::time_point start = Clock::now();
    // Space out the attempts, so that a silent server costs at most 5% of the caller's time.
    const ScopeExit put_off([&] { next_reconnection_ = start + 20 * (Clock::now() - start); });
    std::string problem;
    if (const auto fresh = open(address_, call.timeout() / 4, call, problem)) {
      is_our_server_ = false;
      ended->adopt_socket(*fresh);
      identify_server(call);
    }
  }

  void admit_stock_clients() override {
    if (lease_) lease_->admit_stock_clients();
  }

  std::optional<int64_t> port() override {
    return options_.socket_name.empty() ? std::optional(options_.port) : std::nullopt;
  }

  Route route(StoreCall& call) override {
    if (!lease_ || !lease_->address().is_wildcard()) return main(call)->route();
    std::string problem;
    return route_toward(resolve(options_.host, options_.port, call.gives_up(), problem));
  }

  bool is_served_here() override { return lease_.has_value(); }

  std::string compare_set_note(const std::string& key, const std::string& expected,
                               const std::string& desired, StoreCall& call) override {
    return ask(QueryBatch().ask(Query::kCompareSet).key(key).sized(expected).sized(desired), call);
  }

 private:
  std::unique_ptr<Connection> open(const SocketAddress& address, Millis connect_timeout,
                                   StoreCall& call, std::string& problem) {
    return Connection::open(address, server_, credentials_, connect_timeout, call, problem);
  }

  // Shared, because another thread may call release_connection() while a call uses it.
  std::shared_ptr<Connection> main(StoreCall& call) {
    if (lease_) lease_->throw_if_exhausted();
    if (auto open = open_main()) return open;
    std::string problem;
    std::shared_ptr opened = open(address_, kForever, call, problem);
    if (!opened)
      throw Error(DDP_ERROR_PEER_LOST, {"lost ", server_.text, ": ", problem}, server_.ranks);
    set_main(opened);
    return opened;
  }

  std::shared_ptr<Connection> open_main() {
    const std::lock_guard lock(connections_mutex_);
    return main_;
  }

  void set_main(std::shared_ptr<Connection> connection) {
    const std::lock_guard lock(connections_mutex_);
    main_.swap(connection);
  }

  std::string ask(QueryBatch& request, StoreCall& call) {
    return std::move(main(call)->exchange(request, call).front());
  }

  void identify_server(StoreCall& call) { is_our_server_ = !note(wire::kClockNote, call).empty(); }

  int64_t count_arrivals(int64_t amount, StoreCall& call) {
    return as_number(ask(QueryBatch().ask(Query::kAdd).sized(kArrivalsKey).number(amount), call));
  }

  std::vector<SocketAddress> candidates(StoreCall& call, std::string& problem) const {
    if (!options_.socket_name.empty()) return {SocketAddress::abstract(options_.socket_name)};
    if (!lease_) return resolve(options_.host, options_.port, call.gives_up(), problem);
    if (!lease_->address().is_wildcard()) return {lease_->address()};
    return resolve("localhost", options_.port, call.gives_up(), problem);
  }

  // The server, and its name, may come into being after its clients do.
  void connect(StoreCall& call) {
    std::string problem;
    std::vector<SocketAddress> addresses;
    RendezvousWait wait("connecting", -1, -1);
    Clock::time_point next_lookup;
    Deadline until_warning(warn_after() == kForever ? kForever : attempt_timeout());
    until_warning.expired();  // Starts its clock.
    const auto try_addresses = [&] {
      if (Clock::now() >= next_lookup) {
        addresses = candidates(call, problem);
        next_lookup = Clock::now() + std::chrono::seconds(1);
      }
      for (const SocketAddress& address : addresses) {
        std::string refusal;
        main_ = open(address, attempt_timeout(), call, refusal);
        address_ = address;
        if (main_) return true;
        if (&address == &addresses.front()) problem = refusal;
      }
      call.poll_failures();
      // A host that is up refuses the connection while the server has yet to start.
      if (!addresses.empty() && problem != describe_errno(ECONNREFUSED) &&
          until_warning.expired() && !call.expired()) {
        until_warning = Deadline(kForever);
        warn(DDP_WARNING_LONG_WAIT,
             concat("still trying to reach ", server_.text, " (", problem,
                    "): if its host is up, a ", "firewall may block ", addresses.front().text()));
      }
      wait.update([&] {
        return RendezvousWait::Status{server_.text, server_.ranks,
                                      concat(server_.text, ": ", problem)};
      });
      return false;
    };
    if (poll_until(call.deadline(), try_addresses, Backoff(Micros(500), kPollInterval / 2))) return;
    throw Error(DDP_ERROR_TIMEOUT,
                concat("timed out after ", describe(call.timeout()), " connecting to ",
                       server_.text, ": ", problem),
                server_.ranks);
  }

  std::unique_ptr<Connection> take_spare(StoreCall& call) {
    if (const std::lock_guard lock(connections_mutex_); spare_) return std::move(spare_);
    std::string problem;
    auto opened = open(address_, attempt_timeout(), call, problem);
    // A new server may have taken the port since. If so, the main connection is dead.
    if (opened) ask(QueryBatch().ping(), call);
    return opened;
  }

  TcpOptions options_;
  Credentials credentials_;
  std::optional<ServerLease> lease_;  // Before the connections, so that it outlives them.
  ServerName server_;
  SocketAddress address_ = SocketAddress::abstract("");
  std::atomic<Clock::time_point> next_reconnection_{};
  std::atomic<bool> is_our_server_{false};
  std::mutex connections_mutex_;
  std::shared_ptr<Connection> main_;
  std::unique_ptr<Connection> spare_;
};

}  // namespace

std::shared_ptr<Store> open_tcp_store(TcpOptions options) {
  // A Unix socket joins processes of one user only, so no variable applies to it.
  auto key = std::make_shared<Key>(Key::Settings());
  if (options.socket_name.empty()) {
    key = Key::from_environment();
    if (!key->unmet_demand().empty()) fail(DDP_ERROR_UNSUPPORTED, key->unmet_demand());
    options.host = bare_host(options.host);
    require(options.port >= 0 && options.port <= 65535, "a port must be 0 to 65535, but is ",
            options.port);
    require(options.port != 0 || options.tenancy,
            "only the store's master can be given port 0; the others need the port that it took");
  }
  return make_store<TcpBackend>(std::move(options), key);
}

}  // namespace ddpffi
