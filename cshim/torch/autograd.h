// The reducer's two footholds in torch's autograd engine.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace ddpffi {

// Calls back each time a gradient has been added to a parameter's `grad`, with that gradient. It
// keeps working when the parameter is unfrozen, or changes dtype or device.
class GradientHook {
 public:
  using Callback = std::function<void(const at::Tensor& incoming)>;

  GradientHook(const at::Tensor& parameter, Callback callback);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  // Puts back the part of the hook that Python's Tensor.register_hook removes.
  void renew();

  struct State;

 private:
  std::shared_ptr<State> state_;
};

// Something to be done when the outermost backward has computed all gradients.
class BackwardFinisher {
 public:
  BackwardFinisher();
  virtual ~BackwardFinisher() = default;

  // Finishers of one backward run in the order in which they were made.
  uint64_t order() const { return order_; }
  // Returns whether the later finishers should still run.
  virtual bool finish_backward() = 0;
  // In place of that, if backward raised. From any thread, so it must not block.
  virtual void abandon_backward() = 0;

 private:
  uint64_t order_;
};

// From a hook. Asking twice in one backward is asking once.
void finish_at_end_of_backward(const std::shared_ptr<BackwardFinisher>& finisher);
// Differs for each run of the engine, nested ones included. -1 outside any.
int current_backward();

}  // namespace ddpffi
