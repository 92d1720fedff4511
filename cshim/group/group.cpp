#include "group/group.h"

#include "base/scope_exit.h"
#include "collective/runner.h"
#include "group/stock.h"

namespace ddpffi {

Group::Group(std::unique_ptr<Transport> transport, GroupOptions options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      mailbox_(options_.join_stock ? make_stock_mailbox(*transport_)
                                   : make_mailbox(*transport_, notifier_)) {
  roster_.listen({
      [this](int64_t peer, const Message& message) { return mailbox_->on_message(peer, message); },
      [this] { mailbox_->on_tick(); },
      [this] { on_trouble(); },
  });
}

const Ranks& Group::own_host() const {
  if (options_.join_stock) {
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, "stock torch.distributed ranks do not say where they are");
  }
  return team_.own_host();
}

void Group::wait_for_c10d_jobs() {
  try {
    while (!c10d_jobs_.idle() && !c10d_jobs_.wait_until_idle(kPollInterval)) poll_interrupt();
  } catch (...) {
    fail(current_error());
    throw;
  }
}

void Group::begin_collective() {
  require(!turns_.held_by_this_thread(),
          "a collective cannot start inside another on the same group, as from a signal handler");
  if (!c10d_jobs_.idle()) wait_for_c10d_jobs();
}

void Group::note_caller(Request& request, bool is_behind_blocking_call) {
  if (request.thread_switch) return;
  request.thread_switch = callers_.note_call(
      [&] { return is_behind_blocking_call || (turns_.held() && worker_.idle()); });
}

void Group::throw_if_dropped_work_failed() {
  // A group that has failed says so anyway.
  if (!unreported_->has_dropped() || team_.health().failure()) return;
  if (const auto error = unreported_->take_dropped()) throw Error(*error);
}

void Group::prepare(Request& request) {
  if (!is_point_to_point(request.op)) {
    note_caller(request);
    begin_collective();
  }
  try {
    if (unreported_->has_dropped() && !request.agreed && !request.is_deferred &&
        !request.has_private_tag) {
      throw_if_dropped_work_failed();
    }
    validate(request, rank(), size());
    if (options_.join_stock) require_stock_support(request);
    const Tensor* tensor = request.any_tensor();
    if (tensor ? tensor->gpu().has_value() : request.awaits_gpus) gpu_.prepare(request);
  } catch (...) {
    const Error error = current_error().during(request.name());
    refuse(request, error.what());
    throw Error(error);
  }
  if (request.timeout == Millis(0)) request.timeout = options_.timeout;
}

// Null unless the call has a context that the ranks can compare.
std::unique_ptr<CallContext> Group::context_for(const Call& call, ThreadSwitch thread_switch,
                                                bool with_passes) {
  const bool has_passes = with_passes && recent_passes_.any();
  if (thread_switch == ThreadSwitch::kUnknown && !has_passes) [[likely]]
    return nullptr;
  if (call.agreed || !transport_->compares_calls()) return nullptr;
  return std::make_unique<CallContext>(
      CallContext{thread_switch, has_passes ? recent_passes_.take() : SamplerPasses()});
}

// Every rank calls after a Disagreement. Returns nothing if only the contexts differed, harmlessly.
[[gnu::cold]] std::optional<Error> Group::find_mismatch(Call& call, const CallContext* context,
                                                        const Claim& claim) {
  const ContextComparison found =
      compare_contexts(team_, call.watch, call.signature, context ? *context : CallContext(),
                       callers_.are_several());
  // Earlier results may be wrong, so the group must not go on.
  if (found.swapped_threads) throw Error(*found.swapped_threads);
  if (found.calls_agree && !found.overlapping_samplers) return std::nullopt;
  ++mismatch_count_;
  if (found.calls_agree) return found.overlapping_samplers;
  ErrorFields mismatch = explain_disagreement(team_, call.watch, claim).fields();
  mismatch.text.add(found.advice);
  return Error(std::move(mismatch));
}

// Returns the mismatch, if there is one.
template <class Body, class MakeClaim>
std::optional<Error> Group::run_compared(Call& call, const CallContext* context, const Body& body,
                                         const MakeClaim& make_claim) {
  const uint64_t plain_hash = call.signature.hash;
  const bool was_agreed = call.agreed;
  if (context != nullptr) call.signature.hash = context->mix_into(plain_hash, team_);
  try {
    body();
  } catch (const Disagreement&) {
    call.signature.hash = plain_hash;
    call.agreed = was_agreed;
    if (auto mismatch = find_mismatch(call, context, make_claim())) return mismatch;
    body();
  }
  transport_->finish(call);
  return std::nullopt;
}

// `body` returns a mismatch. Only that leaves the group usable: after anything else the ranks may
// be out of step.
template <class Body>
void Group::take_turn(uint64_t ticket, Call& call, const CallRecord& record, Work* work,
                      const Body& body) {
  std::optional<Error> mismatch;
  try {
    const Turns::Turn turn(turns_, ticket, call.watch);
    try {
      roster_.begin_call(record);
      mismatch = body();
      roster_.end_call();
    } catch (...) {
      // Before the turn passes on, so that the next call does not start.
      throw fail(current_error().during(call.watch.what()));
    }
    // Likewise, so that the next call can report it if the work was dropped.
    if (mismatch && work != nullptr) return work->finish(mismatch->during(call.watch.what()));
  } catch (const Error& error) {
    throw(team_.health().failure() ? error : fail(error)).during(call.watch.what());
  }
  if (mismatch) throw mismatch->during(call.watch.what());
}

// For a blocking call that has its turn, by when all earlier collectives have ended.
std::optional<Error> Group::refuse_for_dropped_work(Call& call) {
  std::optional<Error> error = unreported_->take_dropped();
  if (!error) return std::nullopt;
  if (!transport_->compares_calls()) throw Error(*error);
  call.signature = {};
  run_compared(
      call, nullptr, [&] { transport_->barrier(call); },
      [&] { return Claim::refusal(error->what()); });
  return error;
}

void Group::execute(uint64_t ticket, const Request& request, Work* work) {
  Watch watch(team_, request.name(), request.timeout);
  Call call{watch, signature_of(request, rank(), size()), request.agreed};
  const auto carry_out = [&] {
    if (request.gpu) return gpu_.run(*transport_, call, request);
    run_collective(*transport_, call, request);
  };
  const ScopeExit settled([&] {
    if (request.gpu) gpu_.settle(*request.gpu);
  });
  take_turn(ticket, call, record_of(request, call.signature.hash), work, [&] {
    if (unreported_->has_dropped() && work == nullptr && !request.agreed && !request.is_deferred) {
      if (auto error = refuse_for_dropped_work(call)) return error;
    }
    // The library's own background calls have nobody to tell of a mismatch.
    const bool with_passes = work == nullptr || request.label == nullptr;
    return run_compared(
        call,
        context_for(call, request.thread_switch.value_or(ThreadSwitch::kUnknown), with_passes)
            .get(),
        carry_out, [&] { return Claim{describe(request)}; });
  });
}

template <class Body>
auto Group::reporting_errors(bool reaches_program, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    if (reaches_program && team_.health().failure()) unreported_->note_reported(error);
    throw;
  }
}

int64_t Group::run(Request& request) {
  return reporting_errors(!request.is_deferred, [&]() -> int64_t {
    prepare(request);
    if (is_point_to_point(request.op)) return run_transfer(request);
    if (!worker_.idle()) worker_.hurry();
    execute(turns_.take_ticket(), request);
    return -1;
  });
}

int64_t Group::run_transfer(const Request& request) {
  const std::shared_ptr<Work> work = start_transfer(request, true);
  try {
    work->wait();
  } catch (const Error& error) {
    // The caller gets its memory back, so the transfer cannot be left pending.
    if (error.code() == DDP_ERROR_INTERRUPTED) fail(error);
    work->wait_until_ended();
    throw;
  }
  return request.op == Op::kRecv ? work->sender() : -1;
}

std::shared_ptr<Work> Group::start(Request request) {
  return reporting_errors(true, [&] {
    prepare(request);
    try {
      for (Tensor& tensor : request.outputs) keep_alive(tensor);
      for (Tensor& tensor : request.inputs) keep_alive(tensor);
      return is_point_to_point(request.op) ? start_transfer(std::move(request), false)
                                           : start_collective(std::move(request));
    } catch (...) {
      // With no memory for the call there is none for its refusal, and the peers must not wait.
      throw fail(current_error());
    }
  });
}

std::shared_ptr<Work> Group::start_collective(Request request) {
  team_.health().throw_if_failed();
  const auto shared = std::make_shared<Request>(std::move(request));
  auto work = std::make_shared<Work>(
      notifier_, shared,
      std::shared_ptr<Work::Doer>(shared_from_this(), static_cast<Work::Doer*>(this)));
  if (shared->gpu) work->set_end_on_gpus(gpu_.issue_if_agreed(*shared));
  const auto job = [this, request = shared.get(), work](uint64_t ticket) {
    std::optional<Error> error;
    try {
      execute(ticket, *request, work.get());
    } catch (...) {
      error = current_error();
    }
    if (!work->has_ended()) work->finish(error);
    --pending_collectives_;
  };
  // A callback that waited for this work's callbacks would otherwise wait for itself.
  if (notifier_->is_current_thread()) {
    worker_.hurry();
    ++pending_collectives_;
    job(turns_.take_ticket());
  } else {
    enqueue(job, pace_of(*shared));
    ++pending_collectives_;
  }
  return work;
}

Backlog::Pace Group::pace_of(const Request& request) const {
  constexpr size_t kWorthWaking = 2 << 20;
  constexpr size_t kLongerThanWaking = 16 << 20;
  if (request.gpu) return Backlog::kOnOwnThread;
  size_t size = 0;
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) size += tensor.size_in_bytes();
  }
  if (!is_on_shm_ || size > kLongerThanWaking) return Backlog::kOnOwnThread;
  return size < kWorthWaking ? Backlog::kSoon : Backlog::kAtOnce;
}

// An interrupted wait must leave its work pending, which a call in progress cannot. So a call
// starts here only if it is about to end, and only a peer that stops just then lets an interrupt
// abort it.
void Group::run_backlog(Backlog& backlog, const Work& work, bool may_block) {
  put_off_interrupts(std::chrono::seconds(1));
  const auto may_start = [&] {
    return may_block && !turns_.held() && transport_->peers_are_ready();
  };
  while (!work.has_ended() && backlog.run_next_here(may_start)) {
  }
  put_off_interrupts(Millis(0));
}

std::shared_ptr<Work> Group::start_transfer(Request request, bool is_awaited) {
  std::function<void()> last_step = request.gpu ? gpu_.move_to_host(request) : nullptr;
  auto shared = std::make_shared<Request>(std::move(request));
  auto work = std::make_shared<Work>(
      notifier_, shared, std::shared_ptr<Work::Doer>(shared_from_this(), mailbox_.get()),
      std::move(last_step));
  work->set_message(*shared, roster_.logbook());
  mailbox_->post(std::move(shared), work, is_awaited);
  return work;
}

template <class Job>
void Group::enqueue(Job job, Backlog::Pace pace) {
  // Under one lock, so that the backlog is in the order of the tickets.
  const std::lock_guard lock(enqueuing_);
  const uint64_t ticket = turns_.take_ticket();
  try {
    worker_.add([self = shared_from_this(), job = std::move(job), ticket] { job(ticket); }, pace);
  } catch (...) {
    throw fail(current_error());
  }
}

bool Group::refuse(const Request& request, const std::string& reason) {
  if (!is_point_to_point(request.op)) {
    refuse(reason);
    return true;
  }
  const bool has_peer = std::ranges::count(team_.others(), request.root) > 0 ||
                        (request.op == Op::kRecv && request.root == DDP_ANY_SOURCE);
  if (!has_peer || request.tag < 0 || request.tag > INT32_MAX) return false;
  mailbox_->refuse(request.op, request.root, request.tag,
                   concat("rank ", rank(), "'s ", op_name(request.op), " with tag ", request.tag,
                          " was ", Claim::refusal(reason).text));
  return true;
}

void Group::refuse(const std::string& reason) {
  ++refusal_count_;
  if (!transport_->compares_calls() || team_.health().failure()) return;
  wait_for_c10d_jobs();
  const Claim claim = Claim::refusal(reason);
  const auto set_unheard = [this](const std::string& text) {
    const std::lock_guard lock(mutex_);
    unheard_refusal_ = text;
  };
  set_unheard(claim.text);
  enqueue(
      [this, claim, set_unheard](uint64_t ticket) {
        Watch watch(team_, "a call that this rank refused", options_.timeout);
        Call call{watch, {}};
        try {
          take_turn(ticket, call, {watch.what()}, nullptr, [&] {
            return run_compared(
                call, nullptr, [&] { transport_->barrier(call); }, [&] { return Claim(claim); });
          });
        } catch (...) {
          // The caller has had its error, and the next call meets any failure of the group.
          set_unheard("");
        }
      },
      Backlog::kOnOwnThread);
}

void Group::run_custom(const char* name, const std::string& description,
                       const std::function<void(Transport&, Call&)>& body) {
  begin_collective();
  if (options_.join_stock) {
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, name,
                 " is not possible beside stock torch.distributed ranks");
  }
  Watch watch(team_, name, options_.timeout);
  Call call{watch, signature_of(description)};
  const auto compare_and_run = [&] {
    transport_->barrier(call);
    body(*transport_, call);
  };
  worker_.hurry();
  reporting_errors(true, [&] {
    take_turn(turns_.take_ticket(), call, {name, call.signature.hash}, nullptr, [&] {
      if (auto error = refuse_for_dropped_work(call)) return error;
      return run_compared(call, nullptr, compare_and_run, [&] { return Claim{description}; });
    });
  });
}

std::shared_ptr<std::byte> Group::allocate_shared(const std::string& description, size_t size) {
  std::shared_ptr<std::byte> memory;
  if (options_.join_stock) return memory;
  run_custom("allocating shared memory", description, [&](Transport& transport, Call& call) {
    memory = transport.allocate(call.watch, size);
  });
  return memory;
}

void Group::abort() {
  const Error error(DDP_ERROR_ABORTED, {name_rank(rank()), " aborted the group"}, {rank()});
  // The program has given up its pending work.
  unreported_->note_reported(error);
  fail(error);
}

void Group::share_failure_with(const std::shared_ptr<Group>& other) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sharing_failure_, [](const auto& group) { return group.expired(); });
  sharing_failure_.push_back(other);
}

void Group::on_trouble() {
  transport_->on_trouble();
  turns_.wake();
  const std::optional<Error> failure = team_.health().failure();
  if (!failure || failure->code() == DDP_ERROR_CLOSED) return;
  mailbox_->on_failure();
  std::unique_lock lock(mutex_);
  const auto others = sharing_failure_;
  lock.unlock();
  for (const auto& other : others) {
    if (const auto group = other.lock()) group->fail(*failure);
  }
}

}  // namespace ddpffi
