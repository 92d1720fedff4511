#include "store/connection.h"

#include <poll.h>

namespace ddpffi::tcp {
namespace {

constexpr std::string_view kNonce = "ddp!";

std::string describe_ending(const Channel& channel) {
  const int reason = channel.ending().value_or(0);
  return reason == 0 ? "it closed the connection" : describe_errno(reason);
}

}  // namespace

QueryBatch& QueryBatch::ask(wire::Query query) {
  using enum wire::Query;
  if (query == kCheck || query == kWait) awaited_.push_back(Field::kByte);
  if (query == kPing) awaited_.push_back(Field::kWord);
  if (query == kAdd || query == kNumKeys || query == kDelete) awaited_.push_back(Field::kNumber);
  if (query == kGet || query == kCompareSet) awaited_.push_back(Field::kSized);
  if (query == kListKeys) awaited_.push_back(Field::kList);
  return number(query);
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

QueryBatch& QueryBatch::ping() {
  ask(wire::Query::kPing).bytes_ += kNonce;
  return *this;
}

std::unique_ptr<Connection> Connection::open(const SocketAddress& address, const ServerName& server,
                                             Millis connect_timeout, StoreCall& call,
                                             std::string& problem) {
  Fd socket = try_connect(address, call.gives_up(connect_timeout), problem);
  if (!socket) return nullptr;
  auto connection = std::make_unique<Connection>(std::move(socket), server);
  Values echo;
  try {
    echo = connection->exchange(
        QueryBatch().ask(wire::Query::kValidate).number(wire::kMagic).ping(), call);
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_PEER_LOST) throw;
    problem = describe_ending(connection->channel_);
    return nullptr;
  }
  if (echo.front() == wire::kNoRoom) {
    // Other clients can take the last descriptors before the server's own process has connected.
    if (server.is_in_this_process) {
      throw system_error(EMFILE, {server.text, " has run out of file descriptors (ulimit -n)"});
    }
    throw Error(
        DDP_ERROR_PEER_LOST,
        {server.text, " refused us: its process has run out of file descriptors (ulimit -n)"},
        server.ranks);
  }
  if (echo.front() != kNonce) {
    fail(DDP_ERROR_SYSTEM, "what listens on ", address.text(), " is not a store");
  }
  return connection;
}

Values Connection::exchange(QueryBatch& request, StoreCall& call) {
  const Clock::time_point asked = Clock::now();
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
        sent_on = sockets_replaced_;
        channel_.outbox() += std::exchange(request.bytes_, {});
        sent = unanswered_.emplace_back(std::make_shared<QueryBatch>(std::exchange(request, {})));
      }
      if (!sent->awaited_.empty()) pump(slice);
      if (sent->awaited_.empty()) return std::move(sent->answers_);
      if (channel_.ending()) unanswered_.clear();
      if (channel_.ending() || sent_on != sockets_replaced_) {
        throw Error(DDP_ERROR_PEER_LOST,
                    concat("lost ", server_.text, ": ", describe_ending(channel_)), server_.ranks);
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
}

void Connection::pump(Millis longest) {
  channel_.flush();
  await_socket(channel_.socket(), POLLIN | (channel_.unsent() > 0 ? POLLOUT : 0), longest);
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
  const std::string_view bytes = field == kSized ? reader.sized() : reader.take(fixed_size);
  if (!reader.complete()) return false;
  request.awaited_.pop_front();
  if (field == kList) {
    request.awaited_.insert(request.awaited_.begin(), wire::Reader(bytes).number<uint64_t>(),
                            kSized);
  } else {
    request.answers_.emplace_back(bytes);
  }
  channel_.consume(reader.used());
  return true;
}

}  // namespace ddpffi::tcp
