// c10d's ProcessGroupGloo on plain bytes, with waits that can be ended. Includes no torch header.
#pragma once

#include "store/store.h"
#include "transport/transport.h"

namespace ddpffi {

// Each collective blocks until Gloo has let go of its memory. Once one has thrown, the group has
// failed and Gloo's connections are closed.
class Gloo {
 public:
  // A posted send or receive.
  class Transfer {
   public:
    virtual ~Transfer() = default;
    // Once. Blocks, with no regard for interrupts. Returns a receive's sender.
    virtual int64_t wait(Millis timeout) = 0;
    // From another thread: makes wait() throw.
    virtual void cancel() = 0;
  };

  // Every rank calls one of these. With `ends_together`, no rank returns from a collective before
  // all have their results, so any departure during one is a failure.
  static std::unique_ptr<Gloo> connect(const std::shared_ptr<Mesh>& mesh, Millis timeout,
                                       const std::string& address, bool ends_together);
  static std::unique_ptr<Gloo> join_stock(const std::shared_ptr<Mesh>& mesh, Millis timeout,
                                          const Store& store);
  virtual ~Gloo() = default;

  virtual void barrier(Watch& watch) = 0;
  virtual void broadcast(Watch& watch, Bytes data, int64_t root) = 0;
  virtual void all_reduce(Watch& watch, Bytes data, Dtype dtype, DdpReduceOp op) = 0;
  // Leaves rubbish in `data` on the other ranks.
  virtual void reduce(Watch& watch, Bytes data, int64_t root, Dtype dtype, DdpReduceOp op) = 0;
  // In these three, all parts have one size.
  virtual void all_gather(Watch& watch, BytesList outputs, Bytes input) = 0;
  virtual void gather(Watch& watch, BytesList outputs, Bytes input, int64_t root) = 0;
  virtual void scatter(Watch& watch, Bytes output, BytesList inputs, int64_t root) = 0;
  virtual void all_to_all(Watch& watch, BytesList outputs, BytesList inputs) = 0;

  // Gloo aborts the process if a message is larger than its receive.
  virtual std::unique_ptr<Transfer> post(bool sending, int64_t peer, int64_t tag, Bytes data) = 0;
  // Waits for a transfer as for a collective.
  virtual void await(Watch& watch, Transfer& transfer) = 0;

  // Closes every connection, which fails whatever is pending.
  virtual void sever() = 0;
  // From any thread: makes waits look at the group's health now.
  virtual void wake() = 0;
};

}  // namespace ddpffi
