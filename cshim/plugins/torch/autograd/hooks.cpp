#include "plugins/torch/autograd/hooks.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <map>

#include "base/error.h"
#include "base/process.h"
#include "plugins/torch/tensor/aten.h"

namespace ddpffi {

namespace autograd = torch::autograd;
using autograd::variable_list;
using torch::dynamo::autograd::CompiledNodeArgs;
using torch::dynamo::autograd::SwapSavedVariables;

// Autograd would run a device's nodes on a thread of its own. There Python's signal handlers never
// run, and NCCL calls have no order with those of other threads. So while a model is wrapped, the
// thread that wrapped it runs all of its backward itself.
class OneThreadBackward {
 public:
  static std::shared_ptr<OneThreadBackward> on_this_thread() {
    thread_local std::weak_ptr<OneThreadBackward> known;
    auto shared = known.lock();
    if (!shared) known = shared = std::make_shared<OneThreadBackward>();
    settings().set_multithreading_enabled(false);
    return shared;
  }

  OneThreadBackward() = default;
  OneThreadBackward(const OneThreadBackward&) = delete;
  OneThreadBackward& operator=(const OneThreadBackward&) = delete;
  ~OneThreadBackward() {
    if (std::this_thread::get_id() == thread_) settings().set_multithreading_enabled(was_enabled_);
  }

 private:
  static c10::AutogradState& settings() { return c10::AutogradState::get_tls_state(); }

  const std::thread::id thread_ = std::this_thread::get_id();
  const bool was_enabled_ = settings().get_multithreading_enabled();
};

// Torch drops a parameter's accumulator node and its hooks when the parameter changes dtype or
// device, and a frozen one has none. So two TensorHooks on the tensor itself hook whichever node is
// running. There are two because each of Python's two kinds of tensor hook removes one of them.
struct GradientHook::State : std::enable_shared_from_this<State> {
  State(at::Tensor parameter, Callback callback)
      : parameter(std::move(parameter)), callback(std::move(callback)) {}

  void hook_accumulator();

  // autograd.grad and backward(inputs=...) list the nodes that they run.
  bool is_in_plan() const {
    const auto* plan = autograd::get_current_graph_task_exec_info();
    if (plan == nullptr || plan->empty()) return true;
    const auto entry = plan->find(accumulator.get());
    return entry != plan->end() && entry->second.needed_;
  }

  void before_compiled_backward() {
    hook_accumulator();
    const int current = autograd::get_current_graph_task_id();
    if (std::exchange(announced_backward, current) == current && current != -1) return;
    if (is_in_plan()) callback(nullptr);
  }

  const at::Tensor parameter;
  const Callback callback;
  const std::shared_ptr<OneThreadBackward> one_thread = OneThreadBackward::on_this_thread();
  int announced_backward = -1;
  // The parameter holds its accumulator only weakly.
  decltype(autograd::impl::grad_accumulator(parameter)) accumulator;
  uintptr_t accumulator_key = 0;
};

namespace {

struct TensorHook final : autograd::FunctionPreHook, autograd::PostAccumulateGradHook {
  explicit TensorHook(std::weak_ptr<GradientHook::State> state) : state(std::move(state)) {}

  variable_list operator()(const variable_list& gradients) override {
    (*this)(at::Tensor());
    return gradients;
  }
  void operator()(const at::Tensor& /*parameter*/) override {
    if (const auto live = state.lock()) live->hook_accumulator();
  }
  void compiled_args(CompiledNodeArgs& /*args*/) const override {
    if (const auto live = state.lock()) live->before_compiled_backward();
  }
  void apply_with_saved(at::Tensor& /*parameter*/, SwapSavedVariables& /*saved*/) override {}

  std::weak_ptr<GradientHook::State> state;
};

struct AfterNode final : autograd::FunctionPostHook {
  explicit AfterNode(std::function<void(const variable_list&)> action,
                     std::weak_ptr<GradientHook::State> state = {})
      : action(std::move(action)), state(std::move(state)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    action(inputs);
    return outputs;
  }

  void compiled_args(CompiledNodeArgs& /*args*/) const override {
    if (const auto live = state.lock()) live->before_compiled_backward();
  }

  std::function<void(const variable_list&)> action;
  // Set only if the node is a parameter's accumulator.
  std::weak_ptr<GradientHook::State> state;
};

auto belongs_to(const GradientHook::State* state) {
  return [state](const auto& hook) {
    const auto* ours = dynamic_cast<const TensorHook*>(hook.get());
    return ours != nullptr && ours->state.lock().get() == state;
  };
}

struct Refusal final : autograd::FunctionPreHook {
  explicit Refusal(const char* message) : message(message) {}

  variable_list operator()(const variable_list& /*gradients*/) override {
    fail(DDP_ERROR_UNSUPPORTED, message);
  }
  void compiled_args(CompiledNodeArgs& /*args*/) const override {
    fail(DDP_ERROR_UNSUPPORTED, message);
  }

  const char* message;
};

// The listeners that one run of the engine has reached. The engine's callback owns this, so it is
// destroyed unfinished if backward raises. Compiled autograd drops its callbacks without running
// them, so there its destruction is the end of backward.
class Backward {
 public:
  explicit Backward(bool is_compiled) : is_compiled_(is_compiled) {}
  ~Backward() {
    const bool has_ended_well = is_compiled_ && std::uncaught_exceptions() == exceptions_at_start_;
    while (const auto listener = has_ended_well ? take_next() : nullptr) {
      try {
        if (!listener->finish_backward()) break;
      } catch (...) {
        listener->report_later(current_error());
      }
    }
    while (const auto listener = take_next()) listener->abandon_backward();
  }

  void add(const std::shared_ptr<GradientListener>& listener) {
    const std::lock_guard lock(mutex_);
    listeners_.emplace(listener->order, listener);
  }

  static void end(const std::shared_ptr<Backward>& backward) {
    // A run nested in a node, as in a reentrant checkpoint, passes its listeners to the outer run.
    if (const auto node = autograd::get_current_node()) {
      node->add_post_hook(std::make_unique<AfterNode>([backward](const variable_list&) {
        while (const auto listener = backward->take_next()) {
          const auto lock = listener->lock();
          finish_at_end_of_backward(listener);
        }
      }));
      return;
    }
    while (const auto listener = backward->take_next()) {
      if (!listener->finish_backward()) return;
    }
  }

  std::shared_ptr<GradientListener> take_next() {
    const std::lock_guard lock(mutex_);
    while (!listeners_.empty()) {
      if (auto listener = listeners_.extract(listeners_.begin()).mapped().lock()) return listener;
    }
    return nullptr;
  }

 private:
  const bool is_compiled_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<GradientListener>> listeners_;
};

// Keyed by the engine's number for the run, since one run's nodes may be on several threads.
using RunningBackwards = ProcessWide<std::map<int, std::weak_ptr<Backward>>>;

// No hook of ours runs before the first gradient, nor at all if every parameter has been replaced.
// But torch tells observers of every node that a backward runs. One per thread is enough.
struct BackwardObserver {
  static BackwardObserver& of_this_thread() {
    thread_local BackwardObserver observer;
    return observer;
  }

  static std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*node*/) {
    BackwardObserver& self = of_this_thread();
    const int current = autograd::get_current_graph_task_id();
    if (current == -1 || std::exchange(self.last_backward, current) == current) return nullptr;
    std::erase_if(self.listeners, [](const auto& each) { return each.expired(); });
    for (const auto& each : self.listeners) {
      const auto listener = each.lock();
      if (!listener || !listener->lock()) continue;
      if (listener->must_hear_of_early_failure()) {
        const auto backward = std::make_shared<Backward>(/*is_compiled=*/false);
        backward->add(listener);
        // If it does not raise, only a gradient makes a sync due.
        autograd::Engine::get_default_engine().queue_callback(
            [backward] { backward->take_next(); });
      }
      if (!listener->has_replaced_parameter()) continue;
      autograd::Engine::get_default_engine().queue_callback([each, current] {
        // A backward that reached a reducer has had its check, or belongs to another model.
        if (RunningBackwards::lock()->contains(current)) return;
        if (const auto live = each.lock()) live->finish_backward();
      });
    }
    return nullptr;
  }

  std::vector<std::weak_ptr<GradientListener>> listeners;
  int last_backward = -1;
  std::weak_ptr<void> registration;
};

}  // namespace

std::shared_ptr<void> check_every_backward(const std::weak_ptr<GradientListener>& listener) {
  BackwardObserver& observer = BackwardObserver::of_this_thread();
  observer.listeners.push_back(listener);
  if (auto registration = observer.registration.lock()) return registration;
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(BackwardObserver::before_node)
                                     .scopes({at::RecordScope::BACKWARD_FUNCTION}));
  std::shared_ptr<void> registration(
      &observer, [handle, thread = std::this_thread::get_id()](void*) {
        if (std::this_thread::get_id() == thread && !autograd::get_current_node())
          at::removeCallback(handle);
      });
  observer.registration = registration;
  return registration;
}

bool backward_keeps_graph() {
  return autograd::get_current_graph_task_id() != -1 &&
         autograd::get_current_graph_task_keep_graph();
}

void refuse_backward_through(const at::Tensor& tensor, const char* message) {
  if (const auto& node = tensor.grad_fn()) node->add_pre_hook(std::make_unique<Refusal>(message));
}

void note_overwritten(const Tensor& tensor) {
  if (tensor.impl->version_counter().enabled()) tensor.impl->bump_version();
  if (tensor.impl->autograd_meta() == nullptr || !at::GradMode::is_enabled() || tensor.sparse ||
      tensor.intercepts_calls || !tensor.impl->requires_grad()) {
    return;
  }
  const at::Tensor overwritten = aten_tensor(tensor.impl);
  const at::Tensor whole = overwritten.is_view() ? at::Tensor(overwritten._base()) : overwritten;
  if (whole.is_leaf()) return;
  try {
    // This copies nothing. It gives the tensor a new node, so that what was computed from the old
    // values can still be differentiated.
    overwritten.copy_(overwritten);
  } catch (const c10::Error&) {
    // Autograd allows no write to this view, and will itself refuse to use it from now on.
    return;
  }
  refuse_backward_through(
      whole,
      "backward reached a tensor that a ddpffi collective or receive overwrote, which autograd "
      "cannot differentiate. To only look at the result, pass tensor.detach().clone(). To "
      "differentiate it, use torch.distributed.nn.functional or an autograd.Function");
}

size_t GradientHook::reference_count() const { return state_->accumulator ? 2 : 1; }

void GradientHook::State::hook_accumulator() {
  auto current = autograd::impl::grad_accumulator(parameter);
  if (!current || current == accumulator) return;
  accumulator = std::move(current);
  accumulator_key = accumulator->add_post_hook(std::make_unique<AfterNode>(
      [weak = weak_from_this()](const variable_list& inputs) {
        const at::Tensor incoming = inputs.empty() ? at::Tensor() : inputs[0];
        if (const auto live = weak.lock()) live->callback(&incoming);
      },
      weak_from_this()));
}

bool GradientHook::is_in_unseen_backward(const GradientListener& listener) {
  const int current = autograd::get_current_graph_task_id();
  return current != -1 && current != listener.last_backward;
}

bool GradientHook::awaits_gradient(const GradientListener& listener) const {
  const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
  return nodes != nullptr && is_in_unseen_backward(listener) &&
         nodes->contains(state_->accumulator.get()) && state_->is_in_plan();
}

GradientHook::GradientHook(const at::Tensor& parameter, Callback callback)
    : state_(std::make_shared<State>(parameter, std::move(callback))) {
  autograd::impl::materialize_autograd_meta(parameter);
  renew();
}

void GradientHook::renew() {
  auto& hooks = autograd::impl::hooks(state_->parameter);
  if (std::ranges::any_of(hooks, belongs_to(state_.get()))) return;
  hooks.push_back(std::make_unique<TensorHook>(state_));
  auto& after_accumulating = autograd::impl::post_acc_grad_hooks(state_->parameter);
  if (!after_accumulating) after_accumulating = std::make_unique<TensorHook>(state_);
  state_->hook_accumulator();
}

GradientHook::~GradientHook() {
  // The engine may be iterating over these lists. Hooks that are left in them do nothing.
  if (autograd::get_current_node()) return;
  std::erase_if(autograd::impl::hooks(state_->parameter), belongs_to(state_.get()));
  auto& after_accumulating = autograd::impl::post_acc_grad_hooks(state_->parameter);
  if (belongs_to(state_.get())(after_accumulating)) after_accumulating.reset();
  if (state_->accumulator) state_->accumulator->del_post_hook(state_->accumulator_key);
}

void finish_at_end_of_backward(const std::shared_ptr<GradientListener>& listener,
                               bool is_compiled) {
  const int current = autograd::get_current_graph_task_id();
  if (current == -1) fail(DDP_ERROR_UNSUPPORTED, "this torch's compiled autograd cannot be synced");
  if (std::exchange(listener->last_backward, current) == current) return;
  std::shared_ptr<Backward> backward;
  {
    auto running = RunningBackwards::lock();
    std::erase_if(*running, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Backward>& known = (*running)[current];
    backward = known.lock();
    if (!backward) {
      known = backward = std::make_shared<Backward>(is_compiled);
      autograd::Engine::get_default_engine().queue_callback(
          [backward] { Backward::end(backward); });
    }
  }
  backward->add(listener);
}

}  // namespace ddpffi
