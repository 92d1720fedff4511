// The reducer's hooks in torch's autograd engine: on each parameter, and at the end of backward.
#pragma once

#include <ATen/core/Tensor.h>

#include "ddp/runtime.h"

namespace ddpffi {

// Calls back each time a gradient has been added to a parameter's `grad`, with that gradient. It
// keeps working when the parameter is unfrozen, or changes dtype or device.
class GradientHook {
 public:
  // Compiled autograd runs no C++ hook, so before it starts this is called with null instead.
  using Callback = std::function<void(const at::Tensor* incoming)>;

  GradientHook(const at::Tensor& parameter, Callback callback);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  // Puts back the part of the hook that Python's Tensor.register_hook removes.
  void renew();
  // Whether this thread is in a backward that adds to the parameter's `grad`, and that `listener`
  // has not heard of.
  bool awaits_gradient(const GradientListener& listener) const;
  // Whether this thread is in any backward that `listener` has not heard of.
  static bool is_in_unseen_backward(const GradientListener& listener);

  // How many references to the parameter this holds, by itself and through its accumulator.
  size_t reference_count() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

// Makes a backward fail with `message` if it reaches the node that computed `tensor`.
void refuse_backward_through(const at::Tensor& tensor, const char* message);

// Call from a hook, under the listener's lock. The listener finishes when the outermost backward
// has computed all gradients. A second call in the same backward does nothing.
void finish_at_end_of_backward(const std::shared_ptr<GradientListener>& listener,
                               bool is_compiled = false);

}  // namespace ddpffi
