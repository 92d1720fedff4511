// A store's server: a thread that serves our clients and stock ones.
#pragma once

#include <memory>

#include "net/address.h"
#include "net/key.h"

namespace ddpffi::tcp {

enum class Tenancy : uint8_t {
  // Starts empty, and ends with its lease.
  kExclusive,
  // Serves every such lease of this process on the address, and outlasts them until its clients
  // have left. A rank that is already forming its next group thus never loses the server.
  kShared,
};

class Server;

class ServerLease {
 public:
  // See Admission for the last two. A server that is shared keeps those of its first lease.
  ServerLease(const SocketAddress& address, Tenancy tenancy, const std::shared_ptr<Key>& key,
              bool admits_stock_clients);
  ServerLease(const ServerLease&) = delete;
  ServerLease& operator=(const ServerLease&) = delete;
  ~ServerLease();

  // With the port that was taken.
  const SocketAddress& address() const;
  // Throws if the server has refused a client for lack of descriptors since the last call.
  void throw_if_exhausted() const;
  void admit_stock_clients() const;

 private:
  std::shared_ptr<Server> server_;
};

}  // namespace ddpffi::tcp
