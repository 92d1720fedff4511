#include "ddp/reducer.h"

#include "base/process.h"
#include "base/scope_exit.h"
#include "base/warning.h"
#include "ddp/exchange.h"

namespace ddpffi {
namespace {

// Each entry also has the group, so that a reducer can be skipped without waiting for its lock.
struct LiveReducers {
  struct Entry {
    std::weak_ptr<Reducer> reducer;
    std::weak_ptr<Group> group;
  };
  // By their `order`.
  std::map<uint64_t, Entry> all;

  void after_fork() { all.clear(); }
};

std::atomic<uint64_t> reducers_made{0};

// The `order` of the reducer whose buckets this thread may be launching, or 0.
thread_local uint64_t launching_reducer = 0;

auto launching_for(uint64_t order) {
  return ScopeExit(
      [outer = std::exchange(launching_reducer, order)] { launching_reducer = outer; });
}

bool is_plain(const ModelTensor& tensor) {
  return dynamic_cast<const PlainModelTensor*>(&tensor) != nullptr;
}

}  // namespace

std::shared_ptr<Reducer> Reducer::create(const std::shared_ptr<Group>& group,
                                         const NamedTensors& parameters,
                                         const NamedTensors& buffers,
                                         const ReducerOptions& options) {
  const auto make = [&] {
    auto made = std::make_shared<Reducer>(options);
    made->move_to(group);
    made->rebind(parameters, buffers);
    require(!made->model_.parameters.all().empty(), "a model needs at least one parameter");
    return made;
  };
  auto self = options.meet_at_first_sync ? make() : refusing_on_error(*group, make);
  if (!options.meet_at_first_sync) self->agree_on_model(group, options.broadcast_at_start);
  self->take_over_from_others();
  return self;
}

Reducer::Reducer(const ReducerOptions& options)
    : GradientListener(++reducers_made), state_{options, before_nccl_call} {}

Reducer::~Reducer() { move_to(nullptr); }

void Reducer::set_group(const std::shared_ptr<Group>& group) {
  const auto lock = refusing_on_error(*group, [&] { return lock_between_syncs(); });
  // A rank that is new to the job does not know which frozen parameters were once trained.
  for (const auto& parameter : model_.parameters.all()) parameter->trained = false;
  agree_on_model(group, options_.broadcast_at_start);
}

void Reducer::agree_on_model(const std::shared_ptr<Group>& group, bool broadcasts) {
  failing_on_error(*group, [&] {
    move_to(group, Synchronizer::agree_on_model(state_, *group, order, broadcasts));
    for (const auto& parameter : model_.parameters.all()) parameter->is_new = false;
    sync_->lay_out_buckets(model_.parameters.hash(), reverse_order(model_.parameters.all().size()));
  });
}

void Reducer::move_to(const std::shared_ptr<Group>& group, uint64_t identity) {
  backward_has_raised_ = false;
  if (group) {
    ProcessWide<LiveReducers>::lock()->all[order] = {weak_from_this(), group};
  } else {
    ProcessWide<LiveReducers>::lock()->all.erase(order);
  }
  sync_ = group ? std::make_unique<Synchronizer>(state_, group, identity) : nullptr;
}

// Detaches other reducers of these parameters whose groups are spent. One on a working group is
// left alone, since two reducers may average over two sets of ranks.
void Reducer::take_over_from_others() {
  const auto others = ProcessWide<LiveReducers>::lock()->all;
  for (const auto& [number, entry] : others) {
    const auto group = entry.group.lock();
    const auto other =
        number != order && group && group->is_spent() ? entry.reducer.lock() : nullptr;
    if (!other) continue;
    const std::lock_guard lock(other->mutex_);
    if (other->synchronizing_ || !other->model_.parameters.shares_any_with(model_.parameters)) {
      continue;
    }
    other->move_to(nullptr);
    other->model_ = {};
  }
}

std::unique_lock<std::recursive_mutex> Reducer::lock_between_syncs() {
  std::unique_lock lock(mutex_);
  require(!synchronizing_, "a model cannot be changed or synced from inside its own sync");
  if (!sync_) fail(DDP_ERROR_CLOSED, "the model has been wrapped again, on another group");
  return lock;
}

void Reducer::rebind(const NamedTensors& parameters, const NamedTensors& buffers) {
  const std::lock_guard lock(mutex_);
  require(!synchronizing_, "a model cannot be changed from inside a communication hook");
  if (!sync_) return;
  for (const NamedTensor& parameter : parameters) {
    if (!parameter.tensor) continue;
    parameter.tensor->check_as_parameter(parameter.name);
    if (options_.gradient_as_bucket_view && is_plain(*parameter.tensor)) {
      fail(DDP_ERROR_UNSUPPORTED,
           "gradient_as_bucket_view is for torch tensors, but the parameter ", parameter.name,
           " is in plain memory");
    }
    if (options_.broadcast_at_start) parameter.tensor->require_copyable(parameter.name);
  }
  for (const NamedTensor& buffer : buffers) {
    if (buffer.tensor && options_.broadcast_buffers) buffer.tensor->require_copyable(buffer.name);
  }
  if (!parameters.empty()) sync_->unbind_buckets();
  for (const NamedTensor& parameter : parameters) {
    const std::shared_ptr<ModelTensor> record = model_.parameters.bind(parameter);
    if (!record || std::exchange(record->is_parameter, true)) continue;
    record->is_new = true;
    record->report_to(weak_from_this());
    const TorchPlugin* torch = loaded_torch_plugin;
    if ((options_.checks_for_replaced || options_.gradient_as_bucket_view) && !backward_check_ &&
        torch != nullptr && !is_plain(*record)) {
      backward_check_ = torch->check_every_backward(weak_from_this());
    }
  }
  for (const NamedTensor& buffer : buffers) model_.bind_buffer(buffer);
}

void Reducer::update_buffers() {
  const std::lock_guard lock(mutex_);
  if (!sync_ || synchronizing_ || sync_->buffer_updates().empty()) return;
  without_autograd([&] { sync_->buffer_updates().apply(true); });
}

// Visits all reducers, since the backward that frees a graph may reach only another model.
void Reducer::update_unused_buffers() {
  if (!BufferUpdates::any_in_process()) return;
  const auto reducers = ProcessWide<LiveReducers>::lock()->all;
  for (const auto& [number, entry] : reducers) {
    const auto reducer = entry.reducer.lock();
    if (!reducer) continue;
    const std::unique_lock lock(reducer->mutex_, std::try_to_lock);
    if (!lock || !reducer->sync_ || reducer->synchronizing_ ||
        reducer->syncing_thread_ != std::this_thread::get_id()) {
      continue;
    }
    without_autograd([&] { reducer->sync_->buffer_updates().apply(false); });
  }
}

void Reducer::set_hook(DdpBuiltinHook builtin, RuntimeHook runtime_hook) {
  const std::lock_guard lock(mutex_);
  state_.builtin_hook = builtin;
  state_.runtime_hook =
      runtime_hook ? std::make_shared<RuntimeHook>(std::move(runtime_hook)) : nullptr;
  state_.overlap_is_stale = true;
}

void Reducer::set_presync_hook(std::function<void()> hook) {
  const std::lock_guard lock(mutex_);
  presync_hook_ = std::move(hook);
}

PlainModelTensor& Reducer::plain_parameter(const std::string& name) {
  ModelTensor* found = model_.parameters.find(name);
  if (found == nullptr) fail(DDP_ERROR_INVALID_ARGUMENT, "no parameter is named ", quote(name));
  auto* plain = dynamic_cast<PlainModelTensor*>(found);
  require(plain != nullptr, "the parameter ", name,
          " is a torch tensor, so its gradient is autograd's");
  return *plain;
}

void Reducer::set_gradient(const std::string& name, const Tensor& gradient) {
  const auto lock = lock_between_syncs();
  plain_parameter(name).place_gradient(gradient);
}

void Reducer::mark_ready(const std::string& name) {
  const auto lock = lock_between_syncs();
  PlainModelTensor& parameter = plain_parameter(name);
  parameter.mark_ready();
  on_gradient(parameter, Arrival::kPerhapsGradient);
}

bool Reducer::has_gradient(const std::string& name) {
  const auto lock = lock_between_syncs();
  return plain_parameter(name).has_gradient();
}

void Reducer::sync() {
  const auto lock = lock_between_syncs();
  // A copy, because it may replace itself.
  if (const auto hook = presync_hook_) {
    require(!in_presync_hook_, "a model cannot be synced from inside its own presync hook");
    in_presync_hook_ = true;
    const ScopeExit done([&] { in_presync_hook_ = false; });
    try {
      hook();
    } catch (...) {
      abandon_backward();
      throw;
    }
  }
  synchronize(Role::kTraining, false);
}

void Reducer::join(bool divide_by_active) {
  const auto lock = lock_between_syncs();
  while (synchronize(Role::kOutOfInputs, divide_by_active)) {
  }
  last_to_join_ = sync_->end_uneven_inputs();
}

// Returns whether any rank was still training.
bool Reducer::synchronize(Role role, bool divide_by_active) {
  // This checks again after a presync hook, which may have wrapped the model anew.
  const auto lock = lock_between_syncs();
  const auto event = record_event("ddpffi:ddp_sync", {sync_->sync_count() + 1});
  bool any_trained = false;
  try {
    // Our buckets may be due before those of an earlier model that has yet to sync.
    if (sync_->is_on_nccl()) launch_due_buckets_of(0, order);
    synchronizing_ = true;
    syncing_thread_ = std::this_thread::get_id();
    const ScopeExit done([&] { synchronizing_ = false; });
    // The pointer is copied because this replaces `sync_`.
    if (!sync_->has_agreed_on_model()) agree_on_model(std::shared_ptr(sync_->group()), false);
    const auto run = [&] { any_trained = sync_->run(role, divide_by_active); };
    failing_on_error(*sync_->group(), [&] { without_autograd(run); });
  } catch (...) {
    // The ranks have launched the same buckets, or else the group has failed.
    forget_backward();
    throw;
  }
  state_.arrivals.reset();
  backward_has_raised_ = false;
  update_unused_buffers();
  if (!state_.pending_warning.empty())
    warn(DDP_WARNING_DIVERGENCE, std::exchange(state_.pending_warning, {}));
  return any_trained;
}

// Models that were wrapped later count an earlier model's buckets as NCCL calls, but not the other
// way round. That gives all models' buckets one order.
void Reducer::before_nccl_call() { launch_due_buckets_of(launching_reducer + 1, UINT64_MAX); }

// Covers the reducers whose `order` is at least `first` and below `end`.
void Reducer::launch_due_buckets_of(uint64_t first, uint64_t end) {
  const auto reducers = ProcessWide<LiveReducers>::lock()->all;
  for (auto each = reducers.lower_bound(first); each != reducers.lower_bound(end); ++each) {
    if (const auto reducer = each->second.reducer.lock()) reducer->launch_due_buckets();
  }
}

void Reducer::launch_due_buckets() {
  // A call from any thread but backward's is not ordered with the buckets.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || synchronizing_ || !sync_ || !sync_->is_on_nccl()) return;
  Overlap& overlap = *sync_->overlap();
  const auto launching = launching_for(order);
  try {
    abandon_overlap_if_raised();
    if (!sync_enabled_) return;
    const ModelTensors& parameters = model_.parameters.all();
    if (state_.arrivals.any() || std::ranges::any_of(parameters, &ModelTensor::awaits_gradient)) {
      overlap.launch_due_buckets();
      state_.arrivals.note_nccl_call();
    } else if (std::ranges::any_of(parameters, &ModelTensor::may_await_gradient)) {
      // A rank that has had a gradient by now has launched buckets before this call.
      if (!std::exchange(state_.has_uncounted_calls, true)) overlap.abandon();
    }
  } catch (...) {
    // The order of NCCL calls is lost, so our group fails. The call itself goes on, since it may be
    // on a group that replaces a failed one.
    const Error error = current_error();
    sync_->group()->fail(error);
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

std::unique_lock<std::recursive_mutex> Reducer::lock() {
  if (fork_generation() != fork_generation_) return {};
  return std::unique_lock(mutex_);
}

bool Reducer::on_gradient(ModelTensor& parameter, Arrival arrival) {
  ++gradient_count_;
  if (synchronizing_ || !sync_) return false;
  if (!sync_enabled_) {
    if (parameter.bucket != nullptr) parameter.bucket->free_unviewed_memory();
    return false;
  }
  if (arrival == Arrival::kAnnounced) {
    if (const auto error = sync_->group()->unreported()->take_dropped()) throw Error(*error);
    if (Overlap* overlap = sync_->overlap()) overlap->defer_to_sync();
    return true;
  }
  state_.arrivals.note(parameter, arrival);
  if (parameter.bucket == nullptr) return true;
  try {
    if (Overlap* overlap = sync_->overlap()) {
      const auto launching = launching_for(order);
      overlap->on_arrival(*parameter.bucket);
    } else {
      parameter.bucket->adopt(parameter.slot);
    }
  } catch (...) {
    // The sync at the end of backward will fail in the same way, and can report it.
    state_.overlap_is_stale = true;
  }
  return true;
}

void Reducer::forget_backward() {
  state_.overlap_is_stale = true;
  state_.arrivals.reset();
}

void Reducer::abandon_backward() {
  forget_backward();
  backward_has_raised_ = true;
  if (fork_generation() != fork_generation_) return;
  // If another thread has the lock, the next NCCL call does this.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) abandon_overlap_if_raised();
}

void Reducer::abandon_overlap_if_raised() {
  if (synchronizing_ || !backward_has_raised_.exchange(false)) return;
  if (sync_ && sync_->is_on_nccl()) sync_->overlap()->abandon();
}

void Reducer::report_later(const Error& error) {
  const std::lock_guard lock(mutex_);
  // Remove the gradients, so that no optimizer steps on values that were not averaged.
  for (const auto& parameter : model_.parameters.all()) parameter->remove_gradient();
  if (sync_) sync_->group()->unreported()->add_unconditionally(error.during(kSyncLabel));
}

bool Reducer::has_replaced_parameter() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && options_.checks_for_replaced && sync_enabled_ && !synchronizing_ && sync_ &&
         !sync_->group()->is_spent() &&
         std::ranges::any_of(model_.parameters.all(), &ModelTensor::is_abandoned);
}

// Otherwise this rank's next gradients would be taken into buckets that a peer has spoiled.
bool Reducer::must_hear_of_early_failure() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && options_.gradient_as_bucket_view && sync_enabled_ && !synchronizing_ && sync_ &&
         sync_->overlap() != nullptr &&
         std::ranges::any_of(model_.parameters.all(), &ModelTensor::awaits_gradient);
}

bool Reducer::finish_backward() {
  try {
    sync();
    return true;
  } catch (...) {
    const Error error = current_error();
    if (!on_failure_ || !on_failure_(error)) throw;
    return false;
  }
}

}  // namespace ddpffi
