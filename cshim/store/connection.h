// A client's connection to a store's server.
#pragma once

#include <deque>

#include "base/error.h"
#include "net/channel.h"
#include "net/socket.h"
#include "store/backend.h"
#include "store/wire.h"

namespace ddpffi::tcp {

// Queries to send together, and the shape of what comes back.
class QueryBatch {
 public:
  // Adds a query, whose fields follow.
  QueryBatch& ask(wire::Query query);
  QueryBatch& key(const std::string& user_key) { return sized(wire::kUserMark + user_key); }
  QueryBatch& keys(const Keys& user_keys);
  QueryBatch& sized(std::string_view field);
  template <class Number>
  QueryBatch& number(Number value) {
    wire::put(bytes_, value);
    return *this;
  }
  // Adds a ping. Writes get no answer, so its echo is the proof that they were made.
  QueryBatch& ping();

 private:
  friend class Connection;
  enum class Field : uint8_t { kByte, kWord, kNumber, kSized, kList };

  std::string bytes_;
  std::deque<Field> awaited_;
  Values answers_;
};

// The server, for errors: "the store at 127.0.0.1:29500", and the rank that hosts it if any does.
struct ServerName {
  std::string text;
  Ranks ranks;
  bool is_in_this_process = false;
};

// Any thread may use it, and a call that gives up leaves it usable: the next one finishes sending
// that request and discards its answer.
class Connection {
 public:
  // Gives nothing, and says why in `problem`, if no server is there. Throws if something else is.
  static std::unique_ptr<Connection> open(const SocketAddress& address, const ServerName& server,
                                          Millis patience, StoreCall& call, std::string& problem);

  Connection(Fd socket, ServerName server);

  // One string for each answer, or for each item of a list.
  Values exchange(QueryBatch& request, StoreCall& call);
  // For a query that the server answers when it pleases. False if the call expires first.
  bool await_answer(QueryBatch& request, StoreCall& call);

  // False also while another thread is using it.
  bool has_ended();
  // Carries on over the socket of `fresh`, if this one has ended.
  void go_on_with(Connection& fresh);

  std::string local_host() const { return SocketAddress::bound_to(channel_.socket()).host(); }

 private:
  std::optional<Values> complete(QueryBatch& request, StoreCall& call,
                                 const std::function<bool()>& give_up);
  void pump(Millis longest);
  bool read_field(QueryBatch& request);

  const ServerName server_;
  std::timed_mutex mutex_;
  Channel channel_;
  uint64_t sockets_replaced_ = 0;
  std::deque<std::shared_ptr<QueryBatch>> unanswered_;
};

}  // namespace ddpffi::tcp
