// A parameter or buffer in the runtime's own memory. The runtime says when a gradient is ready.
#pragma once

#include "ddp/runtime.h"

namespace ddpffi {

class PlainModelTensor final : public ModelTensor {
 public:
  explicit PlainModelTensor(Tensor value);

  // See DDP_set_gradient, DDP_mark_ready and DDP_has_gradient.
  void place_gradient(Tensor gradient);
  void mark_ready();
  bool has_gradient() const { return is_ready_ || has_result_; }

  const void* identity() const override { return this; }
  Form form() const override;
  Tensor value(Access /*access*/) const override { return value_; }

  void check_as_parameter(const std::string& given_name) const override;
  uint8_t prepare_gradient(bool out_of_inputs) override;
  void end_sync(bool /*is_mean*/) override { has_result_ = std::exchange(is_ready_, false); }
  GradientVersion gradient_version() const override;
  GradientVersion copy_gradient(const Tensor& dense) const override;
  std::optional<Tensor> gradient(Access /*access*/) const override {
    return is_ready_ ? gradient_ : std::nullopt;
  }
  Tensor make_gradient() override;
  Tensor sparse_gradient(int64_t sparse_dimensions, double factor) const override;

 private:
  const Tensor& placed_gradient() const;

  const Tensor value_;
  std::optional<Tensor> gradient_;
  bool is_ready_ = false;
  bool has_result_ = false;
};

}  // namespace ddpffi
