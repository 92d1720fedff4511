// The gloo backend: Gloo behind our checks, with the reductions that it lacks or gets wrong.
#pragma once

#include "transport/network/gloo.h"

namespace ddpffi {

class GlooTransport : public Transport {
 public:
  GlooTransport(std::unique_ptr<Gloo> gloo, bool check) : gloo_(std::move(gloo)), check_(check) {}

  const char* name() const override { return "gloo"; }
  bool compares_calls() const override { return check_; }

  void barrier(Call& call) override;
  void broadcast(Call& call, Bytes data, int64_t root) override;
  void all_reduce(Call& call, Bytes data, const Reduction& reduction) override;
  void reduce(Call& call, Bytes data, int64_t root, const Reduction& reduction) override;
  void reduce_scatter(Call& call, Bytes output, BytesList inputs,
                      const Reduction& reduction) override;
  void all_gather(Call& call, BytesList outputs, Bytes input) override;
  void all_to_all(Call& call, BytesList outputs, BytesList inputs) override;
  void finish(Call& call) override;

  void send(Watch& watch, int64_t peer, Bytes data) override;
  void receive(Watch& watch, int64_t peer, Bytes data) override;
  void on_trouble() override { gloo_->wake(); }

  Gloo& gloo() { return *gloo_; }

 protected:
  // Whether to leave this reduction to Gloo, with AVG as a sum.
  virtual bool gloo_reduces(const Reduction& reduction) const;

 private:
  void compare(Call& call) const;
  Gloo& begin(Call& call);

  std::unique_ptr<Gloo> gloo_;
  const bool check_;
  bool moved_data_ = false;
};

}  // namespace ddpffi
