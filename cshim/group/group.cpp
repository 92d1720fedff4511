#include "group/group.h"

#include "base/poll.h"
#include "base/scope_exit.h"
#include "collective/runner.h"
#include "group/call_hook.h"
#include "p2p/engine.h"

namespace ddpffi {

Group::Group(std::unique_ptr<Transport> transport, GroupOptions options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      p2p_(options_.join_stock ? torch_plugin().make_c10d_p2p(*transport_)
                               : std::make_unique<P2pEngine>(*transport_, notifier_)) {
  peer_table_.listen({
      [this](int64_t peer, const Message& message) { return p2p_->on_message(peer, message); },
      [this] {
        gpu_.on_tick();
        p2p_->on_tick();
      },
      [this] { on_trouble(); },
  });
}

const Ranks& Group::own_host() const {
  if (options_.join_stock) {
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, "the hosts of stock torch.distributed ranks are not known");
  }
  return team_.own_host();
}

void Group::wait_for_c10d_jobs() {
  if (c10d_jobs_.idle() || c10d_jobs_.is_running_here()) return;
  try {
    const ThreadWait blocked(ThreadWait::kCollective);
    while (!c10d_jobs_.wait_until_idle(kPollInterval)) poll_interrupt();
  } catch (...) {
    fail(current_error());
    throw;
  }
}

void Group::begin_collective() {
  require(!sequencer_.held_by_this_thread(),
          "a collective cannot start inside another on the same group, as from a signal handler");
  if (!c10d_jobs_.idle()) wait_for_c10d_jobs();
}

void Group::note_caller(Request& request, bool is_behind_blocking_call) {
  if (request.thread_switch) return;
  if (!request.depends_on_timing) announce_call(request.name());
  request.thread_switch = callers_.note_call(
      [&] { return is_behind_blocking_call || (sequencer_.held() && worker_.idle()); });
}

void Group::throw_if_dropped_work_failed() {
  // If the group has failed, the call throws that failure instead.
  if (!unreported_->has_dropped() || team_.health().failure()) return;
  if (const auto error = unreported_->take_dropped()) throw Error(*error);
}

void Group::prepare(Request& request) {
  if (is_point_to_point(request.op)) {
    announce_call(request.name());
  } else {
    note_caller(request);
    if (request.queued_at == 0 && !(sequencer_.idle() && c10d_jobs_.idle())) {
      request.queued_at = read_ticks();
    }
    begin_collective();
  }
  const auto check = [&] {
    if (unreported_->has_dropped() && !request.agreed && !request.is_deferred &&
        !request.has_private_tag) {
      throw_if_dropped_work_failed();
    }
    validate(request, rank(), size());
    if (options_.join_stock) torch_plugin().require_c10d_support(request);
    const Tensor* tensor = request.any_tensor();
    if (tensor ? tensor->gpu().has_value() : request.awaits_gpus) gpu_.prepare(request);
  };
  try {
    or_refuse(check, &request);
  } catch (...) {
    throw current_error().during(request.name());
  }
  if (request.timeout == Millis(0)) request.timeout = options_.timeout;
}

// Returns null unless the call has a context that the ranks can compare.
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
      compare_contexts(team_, call.waiter, call.signature, context ? *context : CallContext(),
                       callers_.are_several());
  // Earlier results may be wrong, so the group must not go on.
  if (found.swapped_threads) throw Error(*found.swapped_threads);
  if (found.calls_agree && !found.overlapping_samplers) return std::nullopt;
  ++mismatch_count_;
  if (found.calls_agree) return found.overlapping_samplers;
  ErrorFields mismatch = explain_disagreement(team_, call.waiter, claim).fields();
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
    call.is_retry = true;
    if (auto mismatch = find_mismatch(call, context, make_claim())) return mismatch;
    body();
  }
  transport_->finish(call);
  return std::nullopt;
}

// `body` returns the mismatch, if there is one. A mismatch leaves the group usable. Any exception
// fails the group, since the ranks may then be at different calls.
template <class Body>
void Group::run_in_sequence(uint64_t ticket, Call& call, const CallRecord& record, Ticks queued_at,
                            Work* work, const Body& body) {
  std::optional<Error> mismatch;
  try {
    const Sequencer::Lease lease(sequencer_, ticket, call.waiter);
    try {
      peer_table_.begin_call(record, queued_at);
      mismatch = body();
      peer_table_.end_call();
    } catch (...) {
      // Fail the group while still holding the sequencer, so that the next call does not start.
      throw fail(current_error().during(call.waiter.what()));
    }
    // Finish the work while still holding it too, so that the next call can report dropped work.
    if (mismatch && work != nullptr) return work->finish(mismatch->during(call.waiter.what()));
  } catch (const Error& error) {
    throw(team_.health().failure() ? error : fail(error)).during(call.waiter.what());
  }
  if (mismatch) throw mismatch->during(call.waiter.what());
}

// Runs a barrier whose empty signature matches no call, so that the peers' collective fails with a
// mismatch that gives `reason`. Returns that mismatch.
std::optional<Error> Group::run_refusal(Call& call, const std::string& reason) {
  call.signature = {};
  return run_compared(
      call, nullptr, [&] { transport_->barrier(call); }, [&] { return Claim::refusal(reason); });
}

// A blocking call checks this again once it holds the sequencer, since only then have all earlier
// collectives ended.
std::optional<Error> Group::refuse_for_dropped_work(Call& call) {
  std::optional<Error> error = unreported_->take_dropped();
  if (!error) return std::nullopt;
  if (!transport_->compares_calls()) throw Error(*error);
  run_refusal(call, error->what());
  return error;
}

void Group::execute(uint64_t ticket, const Request& request, Work* work) {
  WaitContext waiter(team_, request.name(), request.timeout);
  if (request.patience != Millis(0)) waiter.be_patient(request.patience);
  Call call{waiter, signature_of(request, rank(), size()), request.agreed};
  const auto run_body = [&] {
    if (request.gpu) return gpu_.run(*transport_, call, request);
    run_collective(*transport_, call, request);
  };
  const ScopeExit settled([&] {
    if (request.gpu) gpu_.settle(*request.gpu);
  });
  run_in_sequence(
      ticket, call, record_of(request, call.signature.hash), request.queued_at, work, [&] {
        if (request.observer) request.observer->on_run();
        const ScopeExit stopped([&] {
          if (request.observer) request.observer->on_stop();
        });
        if (unreported_->has_dropped() && work == nullptr && !request.agreed &&
            !request.is_deferred) {
          if (auto error = refuse_for_dropped_work(call)) return error;
        }
        // The library's own background calls have nobody to tell of a mismatch.
        const bool with_passes = work == nullptr || request.label == nullptr;
        return run_compared(
            call,
            context_for(call, request.thread_switch.value_or(ThreadSwitch::kUnknown), with_passes)
                .get(),
            run_body, [&] { return Claim{describe(request)}; });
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
    if (!worker_.idle()) worker_.wake();
    execute(sequencer_.take_ticket(), request);
    return -1;
  });
}

int64_t Group::run_transfer(const Request& request) {
  const std::shared_ptr<Work> work = start_transfer(std::make_shared<Request>(request), true);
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

std::shared_ptr<Work> Group::start(Request&& request) {
  return reporting_errors(true, [&] {
    prepare(request);
    try {
      for (Tensor& tensor : request.outputs) keep_alive(tensor);
      for (Tensor& tensor : request.inputs) keep_alive(tensor);
      auto shared = std::make_shared<Request>(std::move(request));
      return is_point_to_point(shared->op) ? start_transfer(std::move(shared), false)
                                           : start_collective(shared);
    } catch (...) {
      // A refusal would need memory too, so fail the group to keep the peers from waiting.
      throw fail(current_error());
    }
  });
}

std::shared_ptr<Work> Group::start_collective(const std::shared_ptr<Request>& request) {
  team_.health().throw_if_failed();
  if (request->queued_at == 0) request->queued_at = read_ticks();
  // The news travels while the work is being made, which shortens a wait that follows at once.
  if (!request->gpu && sequencer_.idle()) transport_->announce_collective();
  auto work =
      std::make_shared<Work>(notifier_, request,
                             std::shared_ptr<Work::ProgressSource>(
                                 shared_from_this(), static_cast<Work::ProgressSource*>(this)));
  if (request->gpu) work->set_end_on_gpus(gpu_.issue_if_agreed(*request));
  const auto job = [this, request = request.get(), work](uint64_t ticket) {
    const auto error = catch_error([&] { execute(ticket, *request, work.get()); });
    if (!work->has_ended()) work->finish(error);
    --pending_collectives_;
  };
  // A collective that a callback starts runs at once. If it were queued, its own callbacks would be
  // queued behind this one, which may wait for them.
  if (notifier_->is_running_here()) {
    worker_.wake();
    ++pending_collectives_;
    job(sequencer_.take_ticket());
  } else {
    enqueue(job, schedule_for(*request));
    ++pending_collectives_;
  }
  return work;
}

Executor::Schedule Group::schedule_for(const Request& request) const {
  // Below this size, waking a thread costs more than overlapping the call would gain.
  constexpr size_t kMinImmediateSize = 2 << 20;
  if (request.gpu) return Executor::kOwnThread;
  size_t size = 0;
  for (const Tensors* list : {&request.outputs, &request.inputs}) {
    for (const Tensor& tensor : *list) size += tensor.size_in_bytes();
  }
  if (size >= transport_->max_size_for_waiter()) return Executor::kOwnThread;
  return size < kMinImmediateSize ? Executor::kDelayed : Executor::kImmediate;
}

// An interrupted wait must leave its work pending, but a collective that is running on this thread
// can only be aborted. So one starts here only if the peers are ready, and interrupts are deferred
// meanwhile. An interrupt can then abort it only if a peer stalls for over a second just then.
void Group::run_queued(Executor& executor, const Work& work, bool may_block) {
  defer_interrupts(std::chrono::seconds(1));
  const auto may_start = [&] {
    return may_block && !sequencer_.held() && transport_->peers_are_ready();
  };
  while (!work.has_ended() && executor.run_next_here(may_start)) {
  }
  defer_interrupts(Millis(0));
}

std::shared_ptr<Work> Group::start_transfer(std::shared_ptr<Request> request, bool is_awaited) {
  Work::LastStep last_step = request->gpu ? gpu_.move_to_cpu(*request) : nullptr;
  auto work = std::make_shared<Work>(
      notifier_, request, std::shared_ptr<Work::ProgressSource>(shared_from_this(), p2p_.get()),
      std::move(last_step));
  work->set_message(*request, peer_table_.call_log());
  p2p_->post(std::move(request), work, is_awaited);
  return work;
}

template <class Job>
void Group::enqueue(Job job, Executor::Schedule schedule) {
  // The lock keeps the queued jobs in the order of their tickets.
  const std::lock_guard lock(enqueuing_);
  const uint64_t ticket = sequencer_.take_ticket();
  try {
    worker_.add([self = shared_from_this(), job = std::move(job), ticket] { job(ticket); },
                schedule);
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
  p2p_->refuse(request.op, request.root, request.tag,
               concat("rank ", rank(), "'s ", op_name(request.op), " with tag ", request.tag,
                      " was ", Claim::refusal(reason).text));
  return true;
}

void Group::refuse(const std::string& reason) {
  ++refusal_count_;
  if (!transport_->compares_calls() || team_.health().failure()) return;
  wait_for_c10d_jobs();
  const auto set_pending = [this](const std::string& text) {
    const std::lock_guard lock(mutex_);
    pending_refusal_ = text;
  };
  set_pending(Claim::refusal(reason).text);
  enqueue([this, reason, set_pending](uint64_t ticket) {
    WaitContext waiter(team_, "a call that this rank refused", options_.timeout);
    Call call{waiter, {}};
    try {
      run_in_sequence(ticket, call, {waiter.what()}, 0, nullptr,
                      [&] { return run_refusal(call, reason); });
    } catch (...) {
      // A refusal that reaches the peers throws its mismatch, which the caller's own error has
      // already covered. The next call reports any failure of the group.
      set_pending("");
    }
  });
}

void Group::run_custom(const char* name, const std::string& description,
                       const std::function<void(Transport&, Call&)>& body) {
  announce_call(name);
  begin_collective();
  if (options_.join_stock) {
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, name,
                 " is not possible beside stock torch.distributed ranks");
  }
  WaitContext waiter(team_, name, options_.timeout);
  Call call{waiter, signature_of(description)};
  const auto compare_and_run = [&] {
    transport_->barrier(call);
    body(*transport_, call);
  };
  worker_.wake();
  reporting_errors(true, [&] {
    run_in_sequence(sequencer_.take_ticket(), call, {name, call.signature.hash}, 0, nullptr, [&] {
      if (auto error = refuse_for_dropped_work(call)) return error;
      return run_compared(call, nullptr, compare_and_run, [&] { return Claim{description}; });
    });
  });
}

std::shared_ptr<std::byte> Group::allocate_shared(const std::string& description, size_t size) {
  std::shared_ptr<std::byte> memory;
  if (options_.join_stock) return memory;
  run_custom("allocating shared memory", description, [&](Transport& transport, Call& call) {
    memory = transport.allocate(call.waiter, size);
  });
  return memory;
}

void Group::abort() {
  const Error error(DDP_ERROR_ABORTED, {name_rank(rank()), " aborted the group"}, {rank()});
  // The program asked for this, so the failure of its pending work needs no report.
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
  gpu_.on_trouble();
  sequencer_.wake();
  const std::optional<Error> failure = team_.health().failure();
  if (!failure || failure->code() == DDP_ERROR_CLOSED) return;
  p2p_->on_failure();
  std::unique_lock lock(mutex_);
  const auto others = sharing_failure_;
  lock.unlock();
  for (const auto& other : others) {
    if (const auto group = other.lock()) group->fail(*failure);
  }
}

std::optional<Error> Group::finish_work(Closing how, bool for_all_users) {
  // The time given to calls that may never end: unmatched receives, refusals, and other threads'
  // blocking calls.
  constexpr Millis kGrace{1000};
  const auto has_work_to_finish = [&] {
    const bool has_c10d_jobs = !c10d_jobs_.idle() && !c10d_jobs_.is_running_here();
    return pending_collectives_ > 0 || has_c10d_jobs ||
           p2p_->unfinished(for_all_users).has_transfers;
  };
  const auto is_busy = [&] {
    return has_work_to_finish() || p2p_->unfinished(for_all_users).has_unmatched_receives ||
           (for_all_users && !sequencer_.idle());
  };
  worker_.wake();
  c10d_jobs_.wake();
  p2p_->progress_in_background();
  std::optional<Error> interrupt = catch_error([&] {
    const auto is_done = [&] {
      if (!is_busy() || team_.health().failure() || sequencer_.held_by_this_thread()) return true;
      poll_interrupt();
      return false;
    };
    const auto transfers_are_done = [&] {
      if (is_done() || !has_work_to_finish()) return true;
      // Otherwise two ranks that close with a send to each other would both wait out the timeout.
      if (for_all_users) {
        p2p_->refuse_unreceived(
            concat("rank ", rank(), " closed the group without receiving this message"));
      }
      return false;
    };
    // This is longer than a call's own timeout, whose error is better: it names the late ranks.
    if (!poll_until(kGrace, is_done) && how == Closing::kClean) {
      const ThreadWait blocked(ThreadWait::kMessage, options_.timeout);
      poll_until(options_.timeout + kGrace, transfers_are_done, Backoff(Millis(10)));
    }
  });

  const auto aborted = [&](const std::string& state) {
    return Error(DDP_ERROR_ABORTED, {name_rank(rank()), " closed the group ", state}, {rank()});
  };
  if (!team_.health().failure()) {
    p2p_->cancel_receives(for_all_users, aborted("before a message came for its recv"));
  }
  if (is_busy()) {
    std::unique_lock lock(mutex_);
    const std::string refusal = pending_refusal_;
    lock.unlock();
    fail(aborted(refusal.empty() ? "with a call pending" : "after it called " + refusal));
    // The caller may reuse the memory of pending calls only once they have ended.
    poll_until(2 * kGrace,
               [&] { return !has_work_to_finish() || sequencer_.held_by_this_thread(); });
    p2p_->on_tick();
  }
  return interrupt;
}

std::optional<Group::Pending> Group::pending() {
  const std::optional<Error> failure = team_.health().failure();
  if (failure && failure->code() == DDP_ERROR_CLOSED) return std::nullopt;
  return Pending{!sequencer_.idle() || !c10d_jobs_.idle(), sequencer_.holder(),
                 sequencer_.timeout(), p2p_->backlog()};
}

void Group::remove_user() {
  if (--users_ > 0) return;
  close();
  report_at_exit(unreported_->take_all());
}

std::optional<Error> Group::remove_owner(Closing how) {
  owner_has_left_ = true;
  std::optional<Error> interrupt = users_ > 1 ? finish_work(how, false) : std::nullopt;
  if (--users_ == 0) interrupt = close(how);
  const std::optional<Error> lost = unreported_->take_all();
  return interrupt ? interrupt : lost;
}

std::optional<Error> Group::close(Closing how) {
  if (closed_.exchange(true)) return std::nullopt;
  std::optional<Error> interrupt = finish_work(how);
  peer_table_.leave();
  worker_.stop();
  // A call on another thread must be out of Gloo before the process may exit.
  poll_until(Millis(2000), [&] { return !sequencer_.held() || sequencer_.held_by_this_thread(); });
  p2p_->stop();
  gpu_.close();
  peer_table_.stop();
  // Do not wait for ever: a callback may itself be waiting for this thread, as Node's do.
  notifier_->stop(Millis(1000));
  return interrupt;
}

}  // namespace ddpffi
