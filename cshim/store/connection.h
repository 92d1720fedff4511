// A client's connection to a store's server.
#pragma once

#include <deque>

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

// The server, for errors: "the store at 127.0.0.1:29500", and the rank that runs it if any does.
struct ServerName {
  std::string text;
  Ranks ranks;
  bool is_in_this_process = false;
};

// Any thread may use it, and a call that gives up leaves it usable: the next one finishes sending
// that request and discards its answer.
class Connection {
 public:
  // Returns null, and says why in `problem`, if nothing listens there. Throws if what listens is
  // not a store.
  static std::unique_ptr<Connection> open(const SocketAddress& address, const ServerName& server,
                                          Millis connect_timeout, StoreCall& call,
                                          std::string& problem);

  Connection(Fd socket, ServerName server)
      : server_(std::move(server)), channel_(std::move(socket)) {}

  // One string for each answer, or for each item of a list.
  Values exchange(QueryBatch& request, StoreCall& call);
  // The same, but it waits until `give_up` is true, and then returns nothing.
  std::optional<Values> try_exchange(QueryBatch& request, StoreCall& call, const GivesUp& give_up);

  // Returns false without checking while another thread is using the connection.
  bool has_ended();
  // Carries on over the socket of `fresh`, if this one has ended.
  void adopt_socket(Connection& fresh);

  std::string local_host() const { return SocketAddress::bound_to(channel_.socket()).host(); }

 private:
  void pump(Millis longest);
  bool read_field(QueryBatch& request);

  const ServerName server_;
  std::timed_mutex mutex_;
  Channel channel_;
  uint64_t sockets_replaced_ = 0;
  std::deque<std::shared_ptr<QueryBatch>> unanswered_;
};

}  // namespace ddpffi::tcp
