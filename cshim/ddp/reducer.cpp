#include "ddp/reducer.h"

#include "base/process.h"
#include "base/scope_exit.h"
#include "ddp/exchange.h"
#include "gpu/devices.h"
#include "group/formation.h"

namespace ddpffi {
namespace {

// With their groups, so that one can be passed over without waiting for its sync to end.
struct LiveReducers {
  struct Entry {
    std::weak_ptr<Reducer> reducer;
    std::weak_ptr<Group> group;
  };
  // By their `order`.
  std::map<uint64_t, Entry> all;

  void after_fork() { all.clear(); }
};

// How many reducers hold values for buffers that a graph needs.
std::atomic<int> reducers_with_buffer_updates{0};

// The `order` of the reducer whose buckets this thread may be launching, or 0.
thread_local uint64_t launching_reducer = 0;

auto launching_for(uint64_t order) {
  return ScopeExit(
      [outer = std::exchange(launching_reducer, order)] { launching_reducer = outer; });
}

}  // namespace

GradientListener::GradientListener()
    : order([] {
        static std::atomic<uint64_t> made{0};
        return ++made;
      }()) {}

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
  if (!options.meet_at_first_sync) self->meet(group, options.broadcast_at_start);
  self->take_over_from_others();
  return self;
}

Reducer::Reducer(const ReducerOptions& options)
    : options_(options), fork_generation_(fork_generation()) {}

Reducer::~Reducer() { move_to(nullptr); }

std::string Reducer::settings() const {
  constexpr std::array kOnDivergence{"", ", a warning on divergence", ", an error on divergence",
                                     ", no check for divergence"};
  return concat("buckets of ", options_.bucket_cap_bytes, " bytes",
                options_.broadcast_buffers ? "" : ", no broadcast of buffers",
                options_.broadcast_at_start ? "" : ", no broadcast at the start",
                kOnDivergence[options_.on_divergence]);
}

void Reducer::set_group(const std::shared_ptr<Group>& group) {
  const auto lock = refusing_on_error(*group, [&] { return lock_between_syncs(); });
  // A rank that is new knows nothing of what was frozen when.
  for (const auto& parameter : model_.parameters.all()) parameter->trained = false;
  meet(group, options_.broadcast_at_start);
}

void Reducer::meet(const std::shared_ptr<Group>& group, bool broadcasts) {
  failing_on_error(*group, [&] {
    model_.compare_across(*group, options_.broadcast_buffers || broadcasts, settings());
    const uint64_t identity = all_gather(*group, order, "wrapping a DDP model")[0];
    if (broadcasts) {
      broadcast_tensors(*group, model_.parameters.all(), 0, "DDP's broadcast of parameters");
      model_.broadcast_buffers(*group, 0, "DDP's broadcast of buffers");
    }
    move_to(group);
    identity_ = identity;
    for (const auto& parameter : model_.parameters.all()) parameter->is_new = false;
    lay_out_buckets(model_.parameters_hash(), reverse_order(model_.parameters.all().size()));
  });
}

void Reducer::move_to(std::shared_ptr<Group> group) {
  unbind_buckets();
  overlap_.reset();
  buckets_.clear();
  identity_ = layout_hash_ = 0;
  sync_count_ = leader_ = inexact_syncs_ = 0;
  buffer_updates_.clear();
  note_buffer_updates();
  replicas_ = {};
  has_parted_ = has_uneven_steps_ = follows_arrivals_ = backward_has_raised_ = false;
  if (group) {
    ProcessWide<LiveReducers>::lock()->all[order] = {weak_from_this(), group};
    group->add_user();
  } else {
    ProcessWide<LiveReducers>::lock()->all.erase(order);
  }
  if (const auto left = std::exchange(group_, std::move(group))) left->remove_user();
}

// A reducer on a group that works is left alone: two of them average over two sets of ranks.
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
  if (!group_) fail(DDP_ERROR_CLOSED, "the model has been wrapped again, on another group");
  return lock;
}

void Reducer::rebind(const NamedTensors& parameters, const NamedTensors& buffers) {
  const std::lock_guard lock(mutex_);
  require(!synchronizing_, "a model cannot be changed from inside a communication hook");
  if (!group_) return;
  for (const NamedTensor& parameter : parameters) {
    if (!parameter.tensor) continue;
    parameter.tensor->check_as_parameter(parameter.name);
    if (options_.broadcast_at_start) parameter.tensor->require_copyable(parameter.name);
  }
  for (const NamedTensor& buffer : buffers) {
    if (buffer.tensor && options_.broadcast_buffers) buffer.tensor->require_copyable(buffer.name);
  }
  if (!parameters.empty()) unbind_buckets();
  for (const NamedTensor& parameter : parameters) {
    const std::shared_ptr<ModelTensor> record = model_.parameters.bind(parameter);
    if (!record || std::exchange(record->is_parameter, true)) continue;
    record->is_new = true;
    record->report_to(weak_from_this());
    if (options_.checks_for_replaced && !backward_check_ &&
        dynamic_cast<PlainModelTensor*>(record.get()) == nullptr) {
      backward_check_ = check_every_backward(weak_from_this());
    }
  }
  for (const NamedTensor& buffer : buffers) model_.bind_buffer(buffer);
}

void Reducer::note_buffer_updates() {
  const bool has_any = !buffer_updates_.empty();
  reducers_with_buffer_updates += int{has_any} - int{std::exchange(has_buffer_updates_, has_any)};
}

void Reducer::update_buffers() {
  const std::lock_guard lock(mutex_);
  if (!has_buffer_updates_ || synchronizing_) return;
  without_autograd([&] { buffer_updates_.apply(true); });
  note_buffer_updates();
}

// The backward that frees a graph may reach only another model.
void Reducer::update_unused_buffers() {
  if (reducers_with_buffer_updates == 0) return;
  const auto reducers = ProcessWide<LiveReducers>::lock()->all;
  for (const auto& [number, entry] : reducers) {
    const auto reducer = entry.reducer.lock();
    if (!reducer) continue;
    const std::unique_lock lock(reducer->mutex_, std::try_to_lock);
    if (!lock || reducer->synchronizing_ || reducer->syncing_thread_ != std::this_thread::get_id())
      continue;
    without_autograd([&] { reducer->buffer_updates_.apply(false); });
    reducer->note_buffer_updates();
  }
}

void Reducer::set_hook(DdpBuiltinHook builtin, HostHook host) {
  const std::lock_guard lock(mutex_);
  builtin_hook_ = builtin;
  host_hook_ = host ? std::make_shared<HostHook>(std::move(host)) : nullptr;
  overlap_spoiled_ = true;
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

void Reducer::unbind_buckets() {
  if (!std::exchange(bound_, false)) return;
  overlap_spoiled_ = true;
  for (const auto& bucket : buckets_) bucket->unbind();
}

void Reducer::bind_buckets() {
  if (std::exchange(bound_, true)) return;
  for (const auto& bucket : buckets_) bucket->bind(model_.parameters.all());
}

// Every rank calls.
void Reducer::lay_out_buckets(uint64_t parameters_hash, const std::vector<size_t>& order) {
  unbind_buckets();
  buckets_ =
      Bucket::lay_out(model_.parameters.all(), order, options_.bucket_cap_bytes, is_on_shm());
  layout_hash_ = parameters_hash;
  bind_buckets();

  std::optional<int32_t> gpu;
  for (const auto& bucket : buckets_) {
    if (!gpu) gpu = bucket->gpu();
  }
  if (gpu) require_gpu("a model on a GPU", *gpu);
  // On shm the reduction is work for the same cores, so starting it early gains nothing.
  if (!overlap_ && (gpu || (!is_on_shm() && buckets_.size() > 1 && group_->size() > 1))) {
    const auto own_group = split_group(*group_, 0, 0, group_->options());
    group_->share_failure_with(own_group);
    overlap_ = std::make_unique<Overlap>(own_group, arrivals_, overlap_spoiled_);
  }
  if (!gpu) return;
  listen_for_nccl_calls(before_nccl_call);
  overlap_->connect_nccl(*gpu);
}

// A model's buckets are calls like any other to the models wrapped after it, but not the other way
// round. That gives one order to all of them.
void Reducer::before_nccl_call() { make_way_in(launching_reducer + 1, UINT64_MAX); }

// The reducers whose `order` is at least `first`, and below `end`.
void Reducer::make_way_in(uint64_t first, uint64_t end) {
  const auto reducers = ProcessWide<LiveReducers>::lock()->all;
  for (auto each = reducers.lower_bound(first); each != reducers.lower_bound(end); ++each) {
    if (const auto reducer = each->second.reducer.lock()) reducer->make_way_for_nccl_call();
  }
}

void Reducer::make_way_for_nccl_call() {
  // A call from another thread than backward's has no place in its order.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || synchronizing_ || !is_on_nccl()) return;
  const auto launching = launching_for(order);
  try {
    // Other ranks may have got further before theirs raised.
    if (backward_has_raised_.exchange(false)) overlap_->launch_up_to(overlap_->planned(), false);
    const bool is_in_backward =
        arrivals_.any() ||
        std::ranges::any_of(model_.parameters.all(), &ModelTensor::awaits_gradient);
    if (!sync_enabled_ || !is_in_backward) return;
    overlap_->launch_due_buckets();
    arrivals_.note_nccl_call();
  } catch (...) {
    // The order is lost. But the call may be on a group that replaces one which had failed.
    const Error error = current_error();
    group_->fail(error);
    if (error.code() == DDP_ERROR_INTERRUPTED) throw;
  }
}

std::unique_lock<std::recursive_mutex> Reducer::lock() {
  if (fork_generation() != fork_generation_) return {};
  return std::unique_lock(mutex_);
}

bool Reducer::on_gradient(ModelTensor& parameter, Arrival arrival) {
  ++gradient_count_;
  if (!sync_enabled_ || synchronizing_ || !group_) return false;
  if (arrival == Arrival::kAnnounced) {
    if (const auto error = group_->unreported()->take_dropped()) throw Error(*error);
    overlap_spoiled_ = true;
    return true;
  }
  arrivals_.note(parameter, arrival);
  if (parameter.bucket == nullptr) return true;
  try {
    if (overlap_) {
      const auto launching = launching_for(order);
      overlap_->on_arrival(*parameter.bucket);
    } else {
      parameter.bucket->adopt(parameter.slot);
    }
  } catch (...) {
    // The end of backward meets the same failure, and can report it properly.
    overlap_spoiled_ = true;
  }
  return true;
}

void Reducer::abandon_backward() {
  overlap_spoiled_ = backward_has_raised_ = true;
  arrivals_.start_afresh();
}

void Reducer::report_later(const Error& error) {
  const std::lock_guard lock(mutex_);
  // So that no optimizer steps on this rank's own gradients.
  for (const auto& parameter : model_.parameters.all()) parameter->remove_gradient();
  if (group_) group_->unreported()->add_unconditionally(error.during(kSyncLabel));
}

bool Reducer::has_replaced_parameter() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && sync_enabled_ && !synchronizing_ && group_ && !group_->is_spent() &&
         std::ranges::any_of(model_.parameters.all(), &ModelTensor::is_abandoned);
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
