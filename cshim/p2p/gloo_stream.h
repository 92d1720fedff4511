// One end of a large message between hosts, from the time that it is matched.
#pragma once

#include "collective/request.h"
#include "tensor/layout.h"
#include "transport/network/gloo.h"

namespace ddpffi {

// One thread at a time may use it, but any may call end_send() and stop().
class GlooStream {
 public:
  // `send_id` is the sender's number for the message.
  GlooStream(Transport& transport, std::shared_ptr<const Request> request, int64_t peer,
             int64_t send_id)
      : transport_(transport), request_(std::move(request)), peer_(peer), send_id_(send_id) {}

  int64_t peer() const { return peer_; }
  int64_t send_id() const { return send_id_; }

  // Gives the message to Gloo, unless that would take long. Returns whether it did. Call it before
  // sharing the stream.
  bool post_if_quick();
  // Connects and packs if need be, and gives the message to Gloo unless that is done.
  void post();
  // For a posted stream: see Gloo::wait_briefly.
  bool wait_briefly();
  // Posts a receive if need be, and returns once the tensor holds the message.
  void receive();
  // For a send whose receiver has it all: returns once Gloo has noticed that too.
  void end_send();
  // Call it once the group has failed. Gloo then no longer uses the tensor.
  void stop();

 private:
  bool is_send() const { return request_->op == Op::kSend; }
  WaitContext make_waiter() const {
    return {transport_.team(), request_->name(), request_->timeout, WaitContext::kTransfer};
  }

  Transport& transport_;
  const std::shared_ptr<const Request> request_;
  const int64_t peer_;
  const int64_t send_id_;
  std::mutex mutex_;
  bool has_ended_ = false;
  GlooPeer route_;
  std::optional<Dense> dense_;
  std::unique_ptr<GlooTransfer> transfer_;
};

}  // namespace ddpffi
