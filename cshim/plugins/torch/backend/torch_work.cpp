#include "plugins/torch/backend/torch_work.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "diagnostics/launcher_report.h"

namespace ddpffi {

void raise_in_runtime(const Error& error) {
  report_error(error);
  const auto op = c10::Dispatcher::singleton().findSchema({"ddpffi::raise_error", ""});
  if (op && !on_library_thread()) {
    const c10::impl::ForceDispatchKeyGuard without_modes({}, {});
    const ErrorFields& fields = error.fields();
    torch::jit::Stack stack{int64_t{fields.code}, error.what(),
                            fields.ranks,         fields.operation,
                            fields.is_bystander,  int64_t{fields.error_number}};
    op->callBoxed(stack);
  }
  throw error;
}

c10d::OpType op_type(Op op) {
  using enum c10d::OpType;
  // By Op.
  constexpr std::array kTypes = {BARRIER,   ALLREDUCE,       ALLREDUCE_COALESCED,
                                 BROADCAST, BROADCAST,       REDUCE,
                                 ALLGATHER, _ALLGATHER_BASE, GATHER,
                                 SCATTER,   REDUCE_SCATTER,  _REDUCE_SCATTER_BASE,
                                 ALLTOALL,  ALLTOALL_BASE,   SEND,
                                 RECV};
  static_assert(kTypes.size() == static_cast<size_t>(Op::kRecv) + 1);
  return kTypes[static_cast<size_t>(op)];
}

bool Span::is_profiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE).has_value();
}

struct Span::ProfilerEvent {
  void stop() {
    const c10::DebugInfoGuard guard(profiler);
    record.end();
  }

  std::string title;
  std::vector<c10::IValue> inputs;
  size_t requests_left = 0;
  bool has_started = false;
  at::RecordFunction record{at::RecordScope::USER_SCOPE};
  // The profiler is found through this. Copying the rest of the calling thread's state could take
  // Python's lock.
  std::shared_ptr<c10::ThreadLocalDebugInfo> profiler = c10::ThreadLocalDebugInfo::current();
};

void Span::prepare_profiler_event(std::string title, const TorchTensors& inputs, size_t requests) {
  if (!is_profiling()) return;
  event_ = std::make_shared<ProfilerEvent>();
  event_->title = std::move(title);
  event_->inputs.assign(inputs.begin(), inputs.end());
  event_->requests_left = requests;
  event_->record._setAsync();
}

void Span::on_run() {
  const std::lock_guard lock(mutex_);
  if (!event_ || std::exchange(event_->has_started, true)) return;
  const c10::DebugInfoGuard guard(event_->profiler);
  event_->record.before(event_->title, c10::ArrayRef<const c10::IValue>(event_->inputs.data(),
                                                                        event_->inputs.size()));
}

void Span::on_stop() noexcept {
  const std::lock_guard lock(mutex_);
  if (event_ && --event_->requests_left == 0) event_->stop();
}

void Span::end() noexcept {
  // Declared before the lock so as to be freed after it, since freeing may take Python's lock.
  std::shared_ptr<ProfilerEvent> event;
  std::function<void()> action;
  const std::lock_guard lock(mutex_);
  event.swap(event_);
  action.swap(action_);
  if (event) event->stop();
  if (action) action();
}

TorchWork::TorchWork(int rank, Op op, std::shared_ptr<ddpffi::Work> work, TorchTensors results,
                     std::shared_ptr<C10dQueue> queue)
    : c10d::Work(rank, op_type(op)),
      op_(op),
      work_(std::move(work)),
      results_(std::move(results)),
      queue_(std::move(queue)) {}

// Without a queue, a handle of the C ABI still owns the work.
TorchWork::~TorchWork() {
  if (work_ && queue_) work_->drop();
}

WorkPointer TorchWork::combine(int rank, std::vector<c10::intrusive_ptr<TorchWork>> parts,
                               std::shared_ptr<C10dQueue> queue) {
  struct Tally {
    std::mutex mutex;
    size_t pending = 0;
    std::optional<Error> error;
  };
  const auto tally = std::make_shared<Tally>();
  tally->pending = parts.size() + 1;
  const auto all = make_inline_work();
  const auto count = [tally, all](const Error* error) {
    std::unique_lock lock(tally->mutex);
    if (error != nullptr && !tally->error) tally->error = *error;
    if (--tally->pending > 0) return;
    lock.unlock();
    all->finish(tally->error);
  };
  TorchTensors results;
  for (const auto& part : parts) {
    results.insert(results.end(), part->results_.begin(), part->results_.end());
    part->deliver_outcome_to(count);
  }
  count(nullptr);
  all->report_to(queue->group().unreported());
  auto combined =
      c10::make_intrusive<TorchWork>(rank, Op::kBarrier, all, std::move(results), std::move(queue));
  combined->opType_ = c10d::OpType::COALESCED;
  combined->parts_ = std::move(parts);
  return combined;
}

void TorchWork::deliver_outcome_to(const ddpffi::Work::Callback& callback) {
  work_ ? work_->deliver_outcome_to(callback) : callback(nullptr);
}

void TorchWork::start_timeouts() {
  if (work_ && is_point_to_point(op_)) work_->start_timeout();
  for (const auto& part : parts_) part->start_timeouts();
}

void TorchWork::end_with(const std::shared_ptr<Span>& span) {
  span_ = span;
  work_ ? work_->on_completion([span](const Error*) { span->end(); }) : span->end();
}

std::exception_ptr TorchWork::exception() const {
  std::exception_ptr thrown;
  if (work_ && work_->is_completed()) {
    work_->deliver_outcome_to([&](const Error* error) {
      if (error != nullptr) thrown = std::make_exception_ptr(*error);
    });
  }
  return thrown;
}

int TorchWork::sourceRank() const {
  require(work_ != nullptr, "only a receive has a source rank");
  return static_cast<int>(work_->sender());
}

bool TorchWork::wait(Millis timeout) {
  const bool is_on_queue = queue_ && work_ && !is_point_to_point(op_);
  try {
    if (is_on_queue) queue_->catch_up_with(*work_);
    // Here 0 means no limit, unlike in a call's options.
    if (timeout <= Millis(0)) start_timeouts();
    if (work_) work_->wait(timeout > Millis(0) ? std::min(timeout, kForever) : kForever);
  } catch (const Error& error) {
    synchronize();
    if (queue_) raise_in_runtime(error);
    throw;
  }
  synchronize();
  if (!is_on_queue) return true;
  std::unique_lock lock(mutex_);
  const auto future = future_;
  lock.unlock();
  // The future completes just after the work, and callers read it as soon as this returns.
  if (future) future->wait();
  return true;
}

void TorchWork::synchronize() {
  if (!isCompleted()) return;
  // The work's callbacks may come too late for a profiler that is about to stop.
  if (span_) span_->end();
  for (const auto& part : parts_) part->synchronize();
  // Takes it off torch's list of the works that a compiled graph may wait for.
  c10d::Work::synchronize();
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const c10::IValue value = nested_.empty() ? c10::IValue(results_) : c10::IValue(nested_);
  // Given the devices, torch makes a waiter's streams wait for what a callback has queued.
  std::vector<c10::Device> gpus;
  for (const at::Tensor& result : results_) {
    if (result.is_cuda()) gpus.push_back(result.device());
  }
  const auto future = future_ =
      c10::make_intrusive<c10::ivalue::Future>(value.type(), std::move(gpus));
  lock.unlock();
  start_timeouts();
  deliver_outcome_to([future, value](const Error* error) {
    try {
      // Torch runs the callbacks on the device that is current when the future completes.
      c10::OptionalDeviceGuard device;
      if (!future->devices().empty()) device.reset_device(future->devices()[0]);
      if (error != nullptr) {
        report_error(*error);
        future->setError(std::make_exception_ptr(*error));
      } else {
        future->markCompleted(value);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // One of the future's callbacks threw, and there is no caller to report that to.
    }
  });
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  start_timeouts();
  deliver_outcome_to([future](const Error* error) {
    using enum c10d::WorkResult;
    const auto failure = error && error->code() == DDP_ERROR_TIMEOUT ? TIMEOUT : COMM_ERROR;
    future->markCompleted(static_cast<int64_t>(error ? failure : SUCCESS));
  });
  return future;
}

}  // namespace ddpffi
