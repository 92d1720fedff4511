#include "store/connection.h"

#include <poll.h>

#include "net/user.h"

namespace ddpffi::tcp {
namespace {

std::string_view first_nonce(const Credentials& credentials) {
  if (credentials.as_stock_client) return wire::kNonceAsStock;
  return credentials.key->is_off() ? wire::kNonceWithoutKey : wire::kNonceWithKey;
}

// `answer` is what the server sent in place of the first ping's echo.
Error refusal_error(std::string_view answer, const SocketAddress& address, const ServerName& server,
                    const Key& key) {
  if (answer == wire::kWrongUser) {
    return system_error(EACCES, {server.text, " belongs to another user of this host. To share a ",
                                 "job between users, set DDPFFI_KEY to the same value for each"});
  }
  if (answer == wire::kTlsRequired) {
    return {DDP_ERROR_MISMATCH, {server.text, " asks for a key. ", key.advice()}};
  }
  if (answer != wire::kNoRoom) {
    return {DDP_ERROR_SYSTEM, {"what listens on ", address.text(), " is not a store"}};
  }
  // Other clients can take the last descriptors before the server's own process has connected.
  if (server.is_in_this_process) {
    return system_error(EMFILE, {server.text, " has run out of file descriptors (ulimit -n)"});
  }
  return {DDP_ERROR_PEER_LOST,
          {server.text, " refused us: its process has run out of file descriptors (ulimit -n)"},
          server.ranks};
}

}  // namespace

QueryBatch& QueryBatch::ask(wire::Query query) {
  using enum wire::Query;
  if (query == kCheck || query == kWait) awaited_.push_back(Field::kByte);
  if (query == kPing) awaited_.push_back(Field::kWord);
  if (query == kAdd || query == kNumKeys || query == kDelete) awaited_.push_back(Field::kNumber);
  if (query == kGet || query == kCompareSet || query == kFetchAdd)
    awaited_.push_back(Field::kSized);
  if (query == kListKeys || query == kGetAllOrNone) awaited_.push_back(Field::kList);
  return number(query);
}

QueryBatch& QueryBatch::key(const std::string& user_key) {
  const std::string marked = wire::kUserMark + user_key;
  has_launchers_key_ = has_launchers_key_ || wire::is_launchers_key(marked);
  return sized(marked);
}

QueryBatch& QueryBatch::keys(const Keys& user_keys) {
  number<uint64_t>(user_keys.size());
  for (const std::string& user_key : user_keys) key(user_key);
  return *this;
}

QueryBatch& QueryBatch::sized(std::string_view field) {
  wire::put_sized(bytes_, field);
  return *this;
}

QueryBatch& QueryBatch::ping(std::string_view nonce) {
  ask(wire::Query::kPing).bytes_ += nonce;
  return *this;
}

// The first connection is plain, because a stock server may not answer a handshake at all.
std::unique_ptr<Connection> Connection::open(const SocketAddress& address, const ServerName& server,
                                             Credentials& credentials, Millis connect_timeout,
                                             StoreCall& call, std::string& problem) {
  // A server with too many handshakes going on hangs up on some.
  constexpr int kMaxConnections = 5;
  for (int connections = 0; connections < kMaxConnections; ++connections) {
    const bool uses_tls = credentials.uses_tls;
    std::unique_ptr<Tls> tls = uses_tls ? credentials.key->start_tls(Tls::Role::kClient) : nullptr;
    Fd socket = try_connect(address, call.gives_up(connect_timeout), problem);
    if (!socket) return nullptr;
    auto connection = std::make_unique<Connection>(std::move(socket), server, credentials.key);
    if (uses_tls) connection->channel_.use(std::move(tls));
    const std::optional<std::string> echo = connection->greet(credentials, call);
    if (echo == first_nonce(credentials)) return connection;
    if (!echo) {
      problem = connection->describe_ending();
      if (!uses_tls) return nullptr;
    } else if (*echo == wire::kTlsRequired && !uses_tls && !credentials.key->is_off()) {
      credentials.uses_tls = true;
    } else {
      throw refusal_error(*echo, address, server, *credentials.key);
    }
  }
  return nullptr;
}

// Returns the answer to the first ping, or nothing if the server hangs up.
std::optional<std::string> Connection::greet(const Credentials& credentials, StoreCall& call) {
  QueryBatch greeting;
  greeting.ask(wire::Query::kValidate).number(wire::kMagic).ping(first_nonce(credentials));
  try {
    std::string echo = exchange(greeting, call).front();
    is_trusted_ = channel_.has_tls() || key_->is_off() ||
                  SocketOwners().peer_of(channel_.socket()) == PeerUser::kSame;
    return echo;
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_PEER_LOST) throw;
  }
  if (channel_.ending() != Tls::kRejected) return std::nullopt;
  fail(DDP_ERROR_MISMATCH, server_.text, " has another key, or cannot use one. ", key_->advice());
}

Values Connection::exchange(QueryBatch& request, StoreCall& call) {
  const RunningTime asked = running_time();
  if (auto answers = try_exchange(request, call, [&] { return call.overdue(asked); })) {
    return std::move(*answers);
  }
  throw Error(DDP_ERROR_TIMEOUT,
              concat("timed out after ", describe(call.timeout()), " waiting for an answer from ",
                     server_.text),
              server_.ranks);
}

std::optional<Values> Connection::try_exchange(QueryBatch& request, StoreCall& call,
                                               const GivesUp& give_up) {
  std::shared_ptr<QueryBatch> sent;
  uint64_t sent_on = 0;
  while (true) {
    const Millis slice = std::max(call.next_sleep(), Millis(10));
    if (std::unique_lock lock(mutex_, slice); lock) {
      if (!sent) {
        if (request.has_launchers_key_ && !is_trusted_) {
          fail(DDP_ERROR_MISMATCH, server_.text, " has shown no key, so it is not a launcher's, ",
               "or its launcher has DDPFFI_KEY=none or is of an older release. ", key_->advice());
        }
        sent_on = sockets_replaced_;
        channel_.outbox() += std::exchange(request.bytes_, {});
        sent = unanswered_.emplace_back(std::make_shared<QueryBatch>(std::exchange(request, {})));
      }
      if (!sent->awaited_.empty()) pump(slice);
      if (sent->awaited_.empty()) return std::move(sent->answers_);
      if (channel_.ending()) unanswered_.clear();
      if (channel_.ending() || sent_on != sockets_replaced_) {
        throw Error(DDP_ERROR_PEER_LOST, concat("lost ", server_.text, ": ", describe_ending()),
                    server_.ranks);
      }
    }
    call.poll_failures();
    if (give_up()) return std::nullopt;
  }
}

bool Connection::has_ended() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) pump(Millis(0));
  return lock && channel_.ending();
}

void Connection::adopt_socket(Connection& fresh) {
  const std::lock_guard lock(mutex_);
  if (!channel_.ending()) return;
  ++sockets_replaced_;
  unanswered_.clear();
  channel_ = std::move(fresh.channel_);
  is_trusted_ = fresh.is_trusted_;
  has_gone_silent_ = false;
}

Route Connection::route() const {
  const auto peer = SocketAddress::peer_of(channel_.socket());
  return {SocketAddress::bound_to(channel_.socket()).host(), peer ? peer->host() : ""};
}

std::string Connection::describe_ending() const {
  const int reason = has_gone_silent_ ? ETIMEDOUT : channel_.ending().value_or(0);
  return reason == 0 ? "it closed the connection" : describe_errno(reason);
}

void Connection::pump(Millis longest) {
  channel_.flush();
  const Fd& socket = channel_.socket();
  if (!await_socket(socket, POLLIN | (channel_.is_backed_up() ? POLLOUT : 0), longest) &&
      is_host_silent(socket, running_time())) {
    has_gone_silent_ = true;
    shutdown(socket.get(), SHUT_RDWR);
  }
  if (channel_.ending()) return;
  channel_.receive();
  while (!unanswered_.empty() && read_field(*unanswered_.front())) {
    if (unanswered_.front()->awaited_.empty()) unanswered_.pop_front();
  }
}

bool Connection::read_field(QueryBatch& request) {
  using enum QueryBatch::Field;
  wire::Reader reader(channel_.unread());
  const QueryBatch::Field field = request.awaited_.front();
  const size_t fixed_size = field == kByte ? 1 : field == kWord ? 4 : 8;
  const bool is_count = field == kList && !request.items_left_;
  const bool is_sized = field == kSized || (field == kList && !is_count);
  const std::string_view bytes = is_sized ? reader.sized() : reader.take(fixed_size);
  if (!reader.complete()) return false;
  if (is_count) {
    request.items_left_ = wire::Reader(bytes).number<uint64_t>();
  } else {
    request.answers_.emplace_back(bytes);
    if (request.items_left_) --*request.items_left_;
  }
  if (request.items_left_.value_or(0) == 0) {
    request.items_left_.reset();
    request.awaited_.pop_front();
  }
  channel_.consume(reader.used());
  return true;
}

}  // namespace ddpffi::tcp
