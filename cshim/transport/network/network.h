// Collectives between ranks that share no memory. Small payloads travel inline in the messages that
// compare the calls, and the rest go straight from rank to rank, or round a ring if they are large.
#pragma once

#include "transport/network/exchange.h"
#include "transport/transport.h"
#include "transport/two_step_reduction.h"

namespace ddpffi {

class NetworkTransport final : public Transport {
 public:
  // Every rank of `team` calls.
  NetworkTransport(const Team& team, WaitContext& waiter, bool check)
      : NetworkTransport(team, Gloo::connect(team, waiter), check, Gloo::kFirstCollective) {}
  NetworkTransport(const Team& team, std::shared_ptr<Gloo> gloo, bool check, Gloo::Channel channel)
      : Transport(team), route_{std::move(gloo), channel}, check_(check) {}
  // For operations of an agreed call that run beside those of this transport.
  std::unique_ptr<NetworkTransport> second_channel() const {
    return std::make_unique<NetworkTransport>(team(), route_.gloo, false, Gloo::kSecondCollective);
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
  void all_reduce_quantized(Call& call, Bytes data, const Reduction& reduction,
                            const Quantization& quantization) override;
  void finish(Call& call) override;

  size_t max_size_for_waiter() const override;
  bool peers_are_ready() override;
  GlooPeer gloo_to(int64_t peer, WaitContext* /*waiter*/) override {
    return {route_.gloo.get(), peer};
  }

  // Whether `total` bytes, of all ranks together, are few enough to be sent inline.
  bool fits_inline(size_t total) const;

 private:
  std::string gather_inline(Call& call, Bytes payload, size_t total);
  bool fills_ring(BytesList parts) const;
  void gather_in_ring(Call& call, BytesList outputs, Bytes input);
  void reduce_inline(Call& call, Bytes output, Bytes input, size_t offset,
                     const Reduction& reduction);
  void reduce_in_ring(Call& call, Bytes output, BytesList inputs, const TwoStepReduction& steps);
  void reduce_in_rounds(Call& call, Bytes output, BytesList inputs, const Reduction& reduction);
  size_t window_for(size_t received) const;
  void start(Exchange& exchange, Call& call);
  // The peers in an order that differs on each rank, so that they do not all use one link at once.
  int64_t peer_after(int64_t steps) const { return (team().rank() + steps) % team().size(); }
  int64_t peer_before(int64_t steps) const { return peer_after(team().size() - steps); }

  Exchange::Route route_;
  const bool check_;
  // The exchanges since the ranks last waited for each other.
  int exchanges_ahead_ = 0;
};

}  // namespace ddpffi
