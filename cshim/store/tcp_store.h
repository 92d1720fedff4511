// A store on a server that speaks c10d's TCPStore protocol.
#pragma once

#include "store/server.h"
#include "store/store.h"

namespace ddpffi {

struct TcpOptions {
  std::string host;
  int64_t port = 0;
  // In place of host and port: the name of a Unix socket, for this user's processes on this host.
  std::string socket_name;
  Millis timeout = kDefaultTimeout;
  // Whether rank 0 is to blame when the server is missing or lost.
  bool rank_0_serves = false;
  // Whether Store::release_connection closes the connection. Only for a store that one thread uses.
  bool releases_connection = false;
  // For a group with stock ranks. A client then shows no key, and a server asks for none.
  bool join_stock = false;
  // Whether a stock master is to count this store among its workers. Ours counts every store.
  bool is_worker = true;

  // Set to run the server in this process. The fields after it apply only then.
  std::optional<tcp::Tenancy> tenancy;
  std::optional<std::string> bind_address;
  // How many stores to wait for, this one included.
  int64_t awaited_stores = 0;
};

std::shared_ptr<Store> open_tcp_store(TcpOptions options);

}  // namespace ddpffi
