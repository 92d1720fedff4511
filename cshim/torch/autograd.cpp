#include "torch/autograd.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <map>

#include "base/process.h"

namespace ddpffi {

namespace autograd = torch::autograd;
using autograd::variable_list;

// Torch forgets a parameter's accumulator node, hooks and all, when the parameter changes dtype or
// device, and a frozen one has none. So sentries on the tensor itself hook whichever node is
// running. Each of Python's two kinds of tensor hook evicts one of them.
struct GradientHook::State : std::enable_shared_from_this<State> {
  State(at::Tensor parameter, Callback callback)
      : parameter(std::move(parameter)), callback(std::move(callback)) {}

  void hook_accumulator();

  const at::Tensor parameter;
  const Callback callback;
  // The parameter itself holds it only weakly.
  decltype(autograd::impl::grad_accumulator(parameter)) accumulator;
  uintptr_t accumulator_key = 0;
};

namespace {

struct Sentry final : autograd::FunctionPreHook, autograd::PostAccumulateGradHook {
  explicit Sentry(std::weak_ptr<GradientHook::State> state) : state(std::move(state)) {}

  variable_list operator()(const variable_list& gradients) override {
    (*this)(at::Tensor());
    return gradients;
  }
  void operator()(const at::Tensor& /*parameter*/) override {
    if (const auto live = state.lock()) live->hook_accumulator();
  }

  std::weak_ptr<GradientHook::State> state;
};

struct AfterNode final : autograd::FunctionPostHook {
  explicit AfterNode(std::function<void(const variable_list&)> action)
      : action(std::move(action)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    action(inputs);
    return outputs;
  }

  std::function<void(const variable_list&)> action;
};

auto belongs_to(const GradientHook::State* state) {
  return [state](const auto& hook) {
    const auto* ours = dynamic_cast<const Sentry*>(hook.get());
    return ours != nullptr && ours->state.lock().get() == state;
  };
}

// The finishers that one run of the engine has gathered. The engine's callback owns this, so it is
// destroyed unfinished if backward raises.
class Backward {
 public:
  Backward() = default;
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;
  ~Backward() {
    while (const auto finisher = take_next()) finisher->abandon_backward();
  }

  void add(const std::shared_ptr<GradientListener>& finisher) {
    const std::lock_guard lock(mutex_);
    finishers_.emplace(finisher->order, finisher);
  }

  static void end(const std::shared_ptr<Backward>& backward) {
    // A run nested in a node, as a reentrant checkpoint's is, hands over to the one around it.
    if (const auto node = autograd::get_current_node()) {
      node->add_post_hook(std::make_unique<AfterNode>([backward](const variable_list&) {
        while (const auto finisher = backward->take_next()) {
          const auto lock = finisher->lock();
          finish_at_end_of_backward(finisher);
        }
      }));
      return;
    }
    while (const auto finisher = backward->take_next()) {
      if (!finisher->finish_backward()) return;
    }
  }

 private:
  std::shared_ptr<GradientListener> take_next() {
    const std::lock_guard lock(mutex_);
    while (!finishers_.empty()) {
      if (auto finisher = finishers_.extract(finishers_.begin()).mapped().lock()) return finisher;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<GradientListener>> finishers_;
};

// By the engine's number for the run. Not by thread: a GPU's nodes run on a thread of their own.
using RunningBackwards = ProcessWide<std::map<int, std::weak_ptr<Backward>>>;

}  // namespace

void GradientHook::State::hook_accumulator() {
  auto current = autograd::impl::grad_accumulator(parameter);
  if (!current || current == accumulator) return;
  accumulator = std::move(current);
  accumulator_key = accumulator->add_post_hook(
      std::make_unique<AfterNode>([weak = weak_from_this()](const variable_list& inputs) {
        if (const auto live = weak.lock())
          live->callback(inputs.empty() ? at::Tensor() : inputs[0]);
      }));
}

GradientHook::GradientHook(const at::Tensor& parameter, Callback callback)
    : state_(std::make_shared<State>(parameter, std::move(callback))) {
  autograd::impl::materialize_autograd_meta(parameter);
  renew();
}

void GradientHook::renew() {
  auto& hooks = autograd::impl::hooks(state_->parameter);
  if (std::ranges::any_of(hooks, belongs_to(state_.get()))) return;
  hooks.push_back(std::make_unique<Sentry>(state_));
  auto& after_accumulating = autograd::impl::post_acc_grad_hooks(state_->parameter);
  if (!after_accumulating) after_accumulating = std::make_unique<Sentry>(state_);
  state_->hook_accumulator();
}

GradientHook::~GradientHook() {
  // The engine may be going through these very lists. Hooks that stay do nothing.
  if (autograd::get_current_node()) return;
  std::erase_if(autograd::impl::hooks(state_->parameter), belongs_to(state_.get()));
  auto& after_accumulating = autograd::impl::post_acc_grad_hooks(state_->parameter);
  if (belongs_to(state_.get())(after_accumulating)) after_accumulating.reset();
  if (state_->accumulator) state_->accumulator->del_post_hook(state_->accumulator_key);
}

void finish_at_end_of_backward(const std::shared_ptr<GradientListener>& finisher) {
  const int current = autograd::get_current_graph_task_id();
  if (std::exchange(finisher->last_backward, current) == current) return;
  std::shared_ptr<Backward> backward;
  {
    auto running = RunningBackwards::lock();
    std::erase_if(*running, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Backward>& known = (*running)[current];
    backward = known.lock();
    if (!backward) {
      known = backward = std::make_shared<Backward>();
      autograd::Engine::get_default_engine().queue_callback(
          [backward] { Backward::end(backward); });
    }
  }
  backward->add(finisher);
}

}  // namespace ddpffi
