// Decides which clients a store's server lets in, and to which keys.
//
// A process of this host and user gets all keys, and so does one that shows the key through TLS. A
// stock client may have no key. It gets the keys that are not ddpffi's own, if some process of its
// host has shown the key or if the store serves a group with stock ranks.
#pragma once

#include <set>

#include "net/address.h"
#include "net/key.h"
#include "net/pending.h"
#include "net/user.h"

namespace ddpffi::tcp {

enum class Verdict : uint8_t { kUndecided, kRefused, kStockKeys, kAllKeys };

// Only admit_stock_clients() may be called off the server's thread.
class Admission {
 public:
  Admission(std::shared_ptr<Key> key, const SocketAddress& listening, bool admits_stock_clients);

  void admit_stock_clients() { admits_stock_clients_ = true; }

  // Returns nothing if the client's user is refused, which it has then been told.
  std::optional<PendingConnection> receive(Fd socket);
  // Call this whenever bytes have come, and now and then, until it decides.
  Verdict judge(PendingConnection& client);
  // The last client that judge() has reported since the last call, as in wire::kRefusalNote.
  std::optional<std::string> take_refusal() { return std::exchange(refusal_, std::nullopt); }

 private:
  Verdict judge_handshake(PendingConnection& client);
  Verdict judge_greeting(PendingConnection& client);
  void report(const PendingConnection& client, const std::string& reason);

  const std::shared_ptr<Key> key_;
  const SocketAddress listening_;
  const SocketOwners owners_;
  std::atomic<bool> admits_stock_clients_;
  std::set<std::string> hosts_with_key_;
  std::set<std::string> reported_;
  std::optional<std::string> refusal_;
};

}  // namespace ddpffi::tcp
