// A client's connection to a store's server.
#pragma once

#include <deque>

#include "net/channel.h"
#include "net/key.h"
#include "net/socket.h"
#include "store/backend.h"
#include "store/wire.h"

namespace ddpffi::tcp {

// Queries to send together, and the shape of what comes back.
class QueryBatch {
 public:
  // Adds a query, whose fields follow.
  QueryBatch& ask(wire::Query query);
  QueryBatch& key(const std::string& user_key);
  QueryBatch& keys(const Keys& user_keys);
  QueryBatch& sized(std::string_view field);
  template <class Number>
  QueryBatch& number(Number value) {
    wire::put(bytes_, value);
    return *this;
  }
  // Adds a ping. Writes get no answer, so its echo is the proof that they were made.
  QueryBatch& ping(std::string_view nonce = wire::kNonceAsStock);

 private:
  friend class Connection;
  enum class Field : uint8_t { kByte, kWord, kNumber, kSized, kList };

  std::string bytes_;
  bool has_launchers_key_ = false;
  std::deque<Field> awaited_;
  // The items of a list that have yet to come, once its count has.
  std::optional<uint64_t> items_left_;
  Values answers_;
};

// The server, for errors: "the store at 127.0.0.1:29500", and the rank that runs it if any does.
struct ServerName {
  std::string text;
  Ranks ranks;
  bool is_in_this_process = false;
};

// How the connections of one store show who they are.
struct Credentials {
  std::shared_ptr<Key> key;
  // Whether to ask for no more than a stock client gets, which takes no key.
  bool as_stock_client = false;
  // Set for good once the server has asked for TLS, so that no later server can do without.
  std::atomic<bool> uses_tls{false};
};

// Any thread may use it, and a call that gives up leaves it usable: the next one finishes sending
// that request and discards its answer.
class Connection {
 public:
  // Returns null, and says why in `problem`, if nothing listens there. Throws if what listens is
  // not a store, or refuses this process.
  static std::unique_ptr<Connection> open(const SocketAddress& address, const ServerName& server,
                                          Credentials& credentials, Millis connect_timeout,
                                          StoreCall& call, std::string& problem);

  Connection(Fd socket, ServerName server, std::shared_ptr<Key> key)
      : server_(std::move(server)), key_(std::move(key)), channel_(std::move(socket)) {}

  // One string for each answer, or for each item of a list.
  Values exchange(QueryBatch& request, StoreCall& call);
  // The same, but it waits until `give_up` is true, and then returns nothing.
  std::optional<Values> try_exchange(QueryBatch& request, StoreCall& call, const GivesUp& give_up);

  // Returns false without checking while another thread is using the connection.
  bool has_ended();
  // Carries on over the socket of `fresh`, if this one has ended.
  void adopt_socket(Connection& fresh);

  Route route() const;

 private:
  std::optional<std::string> greet(const Credentials& credentials, StoreCall& call);
  std::string describe_ending() const;
  void pump(Millis longest);
  bool read_field(QueryBatch& request);

  const ServerName server_;
  const std::shared_ptr<Key> key_;
  std::timed_mutex mutex_;
  Channel channel_;
  // Whether the server has the key or runs as this user on this host, or no key is in use.
  bool is_trusted_ = false;
  bool has_gone_silent_ = false;
  uint64_t sockets_replaced_ = 0;
  std::deque<std::shared_ptr<QueryBatch>> unanswered_;
};

}  // namespace ddpffi::tcp
