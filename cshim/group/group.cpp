#include "group/group.h"

#include "collective/operations.h"
#include "control/connect.h"
#include "group/stock.h"

namespace ddpffi {
namespace {

constexpr std::string_view kRefusalPrefix = "something invalid (";

// Says what each rank called. Those that refused their call are at fault, if any did.
Error mismatch_error(const std::vector<std::string>& calls) {
  const Error error = disagreement_error("the ranks' calls do not match", "called", calls);
  Ranks refusing;
  for (int64_t rank = 0; rank < std::ssize(calls); ++rank) {
    if (calls[rank].starts_with(kRefusalPrefix)) refusing.push_back(rank);
  }
  return refusing.empty() ? error : Error(error.code(), error.what(), refusing);
}

}  // namespace

std::string describe_refusal(const std::string& reason) {
  return concat(kRefusalPrefix, reason, ')');
}

Group::Group(std::shared_ptr<Mesh> mesh, std::unique_ptr<Transport> transport, GroupOptions options,
             std::string address, Ranks global_ranks)
    : mesh_(std::move(mesh)),
      transport_(std::move(transport)),
      options_(std::move(options)),
      address_(std::move(address)),
      global_ranks_(std::move(global_ranks)),
      mailbox_(options_.join_stock
                   ? make_stock_mailbox(*mesh_, static_cast<StockTransport&>(*transport_).gloo())
                   : make_mailbox(*mesh_, *transport_, notifier_)) {
  mesh_->listen({
      [this](int64_t peer, const Message& message) { return mailbox_->on_message(peer, message); },
      [this] { mailbox_->on_tick(); },
      [this] { on_trouble(); },
  });
}

void Group::require_not_reentered() const {
  require(!turns_.held_by_this_thread(),
          "a collective cannot start inside another on the same group, as from a signal handler");
}

void Group::prepare(Request& request) {
  if (!is_point_to_point(request.op)) require_not_reentered();
  try {
    validate(request, rank(), size());
    if (const Tensor* tensor = request.any_tensor();
        tensor && tensor->device_type != DDP_DEVICE_CPU) {
      require_gpu("a CUDA tensor");
      gpu_->prepare(request);
    }
    if (options_.join_stock) StockTransport::require_supported(request);
  } catch (const Error& error) {
    refuse(request, error.what());
    throw;
  }
  if (request.timeout == Millis(0)) request.timeout = options_.timeout;
}

// Only a mismatch leaves the group usable: after anything else the ranks may be out of step.
template <class Body, class Describe>
void Group::take_turn(uint64_t ticket, Call& call, const Body& body, const Describe& describe) {
  std::vector<std::string> differing_calls;
  try {
    const Turns::Turn turn(turns_, ticket, call.watch);
    try {
      mesh_->health().throw_if_failed();
      mesh_->count_step();
      try {
        body();
        transport_->finish(call);
        mesh_->count_step();
        return;
      } catch (const Disagreement&) {
        differing_calls = mesh_->all_gather(describe(), call.watch);
        mesh_->count_step();
      }
    } catch (...) {
      // Before the turn passes on, so that the next call does not start.
      throw fail(current_error());
    }
  } catch (const Error& error) {
    throw mesh_->health().failure() ? error : fail(error);
  }
  throw mismatch_error(differing_calls);
}

void Group::execute(uint64_t ticket, const Request& request) {
  Watch watch(*mesh_, request.name(), request.timeout);
  Call call{watch, signature_of(request, rank(), size()), request.agreed};
  const auto carry_out = [&] {
    if (request.marks) return gpu_->run(*transport_, call, request);
    run_collective(*transport_, call, request);
  };
  take_turn(ticket, call, carry_out, [&] { return describe(request); });
}

int64_t Group::run(Request& request) {
  prepare(request);
  if (!is_point_to_point(request.op)) {
    execute(turns_.take_ticket(), request);
    return -1;
  }
  const std::shared_ptr<Work> work = start_transfer(request);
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
  prepare(request);
  for (Tensor& tensor : request.outputs) keep_alive(tensor);
  for (Tensor& tensor : request.inputs) keep_alive(tensor);
  if (is_point_to_point(request.op)) return start_transfer(std::move(request));

  mesh_->health().throw_if_failed();
  const auto shared = std::make_shared<Request>(std::move(request));
  auto work = std::make_shared<Work>(notifier_, shared);
  const auto job = [this, request = shared.get(), work](uint64_t ticket) {
    std::optional<Error> error;
    try {
      execute(ticket, *request);
    } catch (...) {
      error = current_error();
    }
    work->finish(error);
  };
  // A callback that waited for this work's callbacks would otherwise wait for itself.
  if (notifier_->is_current_thread()) {
    job(turns_.take_ticket());
  } else {
    enqueue(job);
  }
  return work;
}

std::shared_ptr<Work> Group::start_transfer(Request request) {
  std::function<void()> last_step = request.marks ? gpu_->move_to_host(request) : nullptr;
  const auto shared = std::make_shared<Request>(std::move(request));
  auto work = std::make_shared<Work>(notifier_, shared, std::move(last_step));
  mailbox_->post(shared, work);
  return work;
}

void Group::enqueue(std::function<void(uint64_t)> job) {
  // Under one lock, so that the queue is in the order of the tickets.
  const std::lock_guard lock(enqueuing_);
  const uint64_t ticket = turns_.take_ticket();
  try {
    worker_.post([self = shared_from_this(), job = std::move(job), ticket] { job(ticket); });
  } catch (...) {
    throw fail(current_error());
  }
}

bool Group::refuse(const Request& request, const std::string& reason) {
  if (!is_point_to_point(request.op)) {
    refuse(reason);
    return true;
  }
  const bool has_peer = std::ranges::count(mesh_->others(), request.root) > 0 ||
                        (request.op == Op::kRecv && request.root == DDP_ANY_SOURCE);
  if (!has_peer || request.tag < 0 || request.tag > INT32_MAX) return false;
  mailbox_->refuse(request.op, request.root, request.tag,
                   concat("rank ", rank(), "'s ", op_name(request.op), " with tag ", request.tag,
                          " was ", describe_refusal(reason)));
  return true;
}

void Group::refuse(const std::string& reason) {
  ++refusal_count_;
  if (!transport_->compares_calls() || mesh_->health().failure()) return;
  const std::string description = describe_refusal(reason);
  const auto set_unheard = [this](const std::string& text) {
    const std::lock_guard lock(mutex_);
    unheard_refusal_ = text;
  };
  set_unheard(description);
  enqueue([this, description, set_unheard](uint64_t ticket) {
    Watch watch(*mesh_, "a call that this rank refused", options_.timeout);
    Call call{watch, {}};
    try {
      take_turn(
          ticket, call, [&] { transport_->barrier(call); },
          [&] { return std::string(description); });
    } catch (...) {
      // The caller has had its error, and the next call meets any failure of the group.
      set_unheard("");
    }
  });
}

void Group::run_custom(const char* name, const std::string& description,
                       const std::function<void(Transport&, Call&)>& body) {
  require_not_reentered();
  if (options_.join_stock) {
    ddpffi::fail(DDP_ERROR_UNSUPPORTED, name,
                 " is not possible beside stock torch.distributed ranks");
  }
  Watch watch(*mesh_, name, options_.timeout);
  Call call{watch, signature_of(description)};
  const auto compare_and_run = [&] {
    transport_->barrier(call);
    body(*transport_, call);
  };
  take_turn(turns_.take_ticket(), call, compare_and_run, [&] { return description; });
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
  fail(Error(DDP_ERROR_ABORTED, concat("rank ", rank(), " aborted the group"), {rank()}));
}

void Group::share_failure_with(const std::shared_ptr<Group>& other) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sharing_failure_, [](const auto& group) { return group.expired(); });
  sharing_failure_.push_back(other);
}

void Group::on_trouble() {
  transport_->on_trouble();
  turns_.wake();
  const std::optional<Error> failure = mesh_->health().failure();
  if (!failure || failure->code() == DDP_ERROR_CLOSED) return;
  mailbox_->on_failure();
  std::unique_lock lock(mutex_);
  const auto others = sharing_failure_;
  lock.unlock();
  for (const auto& other : others) {
    if (const auto group = other.lock()) group->fail(*failure);
  }
}

void Group::close() {
  if (closed_.exchange(true)) return;
  const auto idle = [&] { return turns_.idle() && mailbox_->idle(); };
  for (Deadline grace(Millis(1000)); !idle() && !grace.expired();) {
    if (mesh_->health().failure() || turns_.held_by_this_thread()) break;
    std::this_thread::sleep_for(Millis(1));
  }
  if (idle()) {
    // Unless calls end together, peers may still be reading what closing Gloo would cut off.
    for (Deadline grace(Millis(1000)); !transport_->compares_calls() && !grace.expired();) {
      const Health& health = mesh_->health();
      if (health.failure() || health.gone().any_lost() || mesh_->roll_call().empty()) break;
      std::this_thread::sleep_for(Millis(2));
    }
    mesh_->leave();
  } else {
    std::unique_lock lock(mutex_);
    const std::string state =
        unheard_refusal_.empty() ? "with a call pending" : "after it called " + unheard_refusal_;
    lock.unlock();
    fail(Error(DDP_ERROR_ABORTED, concat("rank ", rank(), " closed the group ", state), {rank()}));
  }
  worker_.stop();
  Deadline patience(Millis(2000));
  // A call on another thread must be out of Gloo before the process may exit.
  while (turns_.held() && !turns_.held_by_this_thread() && !patience.expired()) {
    std::this_thread::sleep_for(Millis(1));
  }
  mailbox_->stop();
  if (gpu_) gpu_->close();
  mesh_->stop();
  // A callback may be waiting for this very thread, as Node's do.
  notifier_->stop_unless_stuck(Millis(1000));
}

}  // namespace ddpffi
