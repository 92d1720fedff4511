// Collectives as stock torch.distributed makes them on Gloo, so with no checks.
#pragma once

#include "store/store.h"
#include "torch/gloo_link.h"
#include "transport/transport.h"

namespace ddpffi {

class StockTransport final : public Transport {
 public:
  StockTransport(const Team& team, Watch& watch, const Store& store);

  const char* name() const override { return "gloo"; }
  bool compares_calls() const override { return false; }

  void barrier(Call& call) override;
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void gather(Call& call, BytesList outputs, Bytes input, int64_t root) override;
  void scatter(Call& call, Bytes output, BytesList inputs, int64_t root) override;
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;

  void on_trouble() override { link_.wake(); }

  GlooLink& link() { return link_; }

 private:
  template <class Start>
  void run(Call& call, const Start& start);

  GlooLink link_;
};

}  // namespace ddpffi
