// Collectives between ranks that share no memory. Small payloads travel inline in the messages that
// compare the calls, and the rest go straight from rank to rank over Gloo.
#pragma once

#include "transport/network/gloo.h"

namespace ddpffi {

class NetworkTransport final : public Transport {
 public:
  // Every rank of `team` calls.
  NetworkTransport(const Team& team, WaitContext& waiter, bool check)
      : NetworkTransport(team, Gloo::connect(team, waiter), check, Gloo::kFirstCollective) {}
  NetworkTransport(const Team& team, std::shared_ptr<Gloo> gloo, bool check, Gloo::Channel channel)
      : Transport(team), gloo_(std::move(gloo)), check_(check), channel_(channel) {}
  // For operations of an agreed call that run beside those of this transport.
  std::unique_ptr<NetworkTransport> second_channel() const {
    return std::make_unique<NetworkTransport>(team(), gloo_, false, Gloo::kSecondCollective);
  }

  const char* name() const override { return "gloo"; }
  bool compares_calls() const override { return check_; }

  void barrier(Call& call) override { gather_inline(call, {}, 0); }
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;
  void finish(Call& call) override;

  void send(WaitContext& waiter, int64_t peer, Bytes data) override {
    gloo_->exchange(waiter, Gloo::kMessages, {}, {{peer, data}});
  }
  void receive(WaitContext& waiter, int64_t peer, Bytes data) override {
    gloo_->exchange(waiter, Gloo::kMessages, {{peer, data}}, {});
  }
  void on_trouble() override { gloo_->wake(); }

  // Whether `total` bytes, of all ranks together, are few enough to be sent inline.
  bool fits_inline(size_t total) const;

 private:
  std::string gather_inline(Call& call, Bytes payload, size_t total);
  void reduce_inline(Call& call, Bytes output, Bytes input, size_t offset,
                     const Reduction& reduction);
  void exchange(Call& call, PeerBuffers receives, PeerBuffers sends);

  const std::shared_ptr<Gloo> gloo_;
  const bool check_;
  const Gloo::Channel channel_;
  bool used_gloo_ = false;
};

}  // namespace ddpffi
