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
  bool rank_0_hosts = false;
  // Whether Store::rest hangs up. Only for a store that one thread uses.
  bool rests = false;

  // Set to host the server; the rest is for that case.
  std::optional<tcp::Tenancy> hosting;
  std::optional<std::string> bind_address;
  // How many stores to wait for, this one included.
  int64_t awaited_stores = 0;
};

std::shared_ptr<Store> open_tcp_store(TcpOptions options);

}  // namespace ddpffi
