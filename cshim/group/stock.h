// A rank among stock torch.distributed ranks: it must send exactly what one of those would.
#pragma once

#include "group/mailbox.h"
#include "transport/network/gloo_transport.h"

namespace ddpffi {

class StockTransport final : public GlooTransport {
 public:
  explicit StockTransport(std::unique_ptr<Gloo> gloo) : GlooTransport(std::move(gloo), false) {}

  // Refuses a valid request that stock ranks have no counterpart to.
  static void require_supported(const Request& request);

  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void gather(Call& call, BytesList outputs, Bytes input, int64_t root) override {
    gloo().gather(call.watch, outputs, input, root);
  }
  void scatter(Call& call, Bytes output, BytesList inputs, int64_t root) override {
    gloo().scatter(call.watch, output, inputs, root);
  }

 private:
  bool gloo_reduces(const Reduction& /*reduction*/) const override { return true; }
};

std::unique_ptr<Mailbox> make_stock_mailbox(Mesh& mesh, Gloo& gloo);

}  // namespace ddpffi
