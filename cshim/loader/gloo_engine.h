// All that the library asks of Gloo. The torch plug-in provides it with torch's Gloo, and the Gloo
// plug-in with the system's.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/waiting.h"

namespace ddpffi {

// Where the ranks tell each other their addresses.
class GlooStore {
 public:
  virtual ~GlooStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  // Waits for the key, and throws if the group fails first.
  virtual std::string get(const std::string& key) = 0;
};

// A send or receive that has been posted. Gloo does not use its memory once it is destroyed.
class GlooTransfer {
 public:
  virtual ~GlooTransfer() = default;

  // Returns true once the transfer has ended, or false after wake(). Gloo's waits have no other way
  // to end early: one that times out closes all connections.
  virtual bool wait(Millis timeout) = 0;
  // From any thread: ends the present wait, or else the next. The transfer goes on.
  virtual void wake() = 0;
};

// A connection to each other rank.
class GlooContext {
 public:
  virtual ~GlooContext() = default;

  // The sends to a peer match its receives in the same slot, in order. Gloo aborts the process if a
  // message is larger than its receive.
  virtual std::unique_ptr<GlooTransfer> post(bool is_send, int64_t peer, int32_t slot,
                                             std::span<std::byte> data) = 0;
};

struct GlooSetup {
  int rank;
  int size;
  // Where this rank listens.
  std::string address;
  std::shared_ptr<GlooStore> store;
  Millis timeout;
};

struct GlooEngine {
  // Ranks can connect only if this is equal.
  std::string (*name)();
  // Blocks until all ranks are connected, and cannot be interrupted.
  std::unique_ptr<GlooContext> (*connect)(const GlooSetup& setup);
};

}  // namespace ddpffi
