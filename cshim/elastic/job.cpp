#include "elastic/job.h"

#include "base/scope_exit.h"
#include "base/warning.h"
#include "diagnostics/launcher_report.h"
#include "elastic/membership.h"
#include "group/create.h"
#include "group/small_calls.h"

namespace ddpffi {
namespace {

// A failure that loses no rank may be a passing network fault, which a retry mends. It may also be
// a deadlock in the program, so the retries are limited.
constexpr int kMaxRetries = 3;

// An error that all ranks get together, so that the job can go on.
struct AgreedError : Error {
  explicit AgreedError(const Error& error) : Error(error) {}
};

std::optional<CheckpointFolder> open_folder(const std::optional<std::string>& path) {
  return path ? std::optional(CheckpointFolder(*path)) : std::nullopt;
}

int64_t calls_made(const Group& group) {
  const CallLog& log = group.team().peer_table().call_log();
  return log.calls() + log.messages();
}

std::string all_settings(const JobOptions& options) {
  return concat("a min_size of ", options.min_size, '\n',
                options.checkpoint
                    ? concat("a checkpoint every ", options.checkpoint_every, " steps")
                    : "no checkpoints",
                '\n', options.settings);
}

}  // namespace

struct Job::Report {
  int64_t saved_step;
  // From this step's inspection, or 0.
  uint64_t inspected_hash;
  Occasion occasion;
  bool needs_copies;
  bool wants_stop;
  // Only rank 0 decides on these.
  bool wants_inspection;
  bool has_newcomers;
  bool has_waited_enough;
  std::array<bool, 2> padding;
};

// Runs the body of a public method. An error of this rank's alone ends its part in the job.
template <class Body>
auto Job::exclusively(const Body& body) {
  require(!is_in_call_.exchange(true), "another call on the job has not returned yet");
  const ScopeExit done([&] { is_in_call_ = false; });
  if (end_) throw Error(*end_);
  try {
    return body();
  } catch (const AgreedError&) {
    throw;
  } catch (...) {
    end_ = current_error();
    group()->unreported()->note_reported(group()->fail(*end_));
    throw;
  }
}

Job::Job(const std::shared_ptr<Store>& store, int64_t rank, int64_t size, JobOptions options)
    : options_(std::move(options)),
      store_(*store),
      replica_(options_.state, all_settings(options_), options_.step,
               open_folder(options_.checkpoint)),
      is_newcomer_(size == 0),
      needs_copies_(!options_.reports_changes) {
  require(!options_.group.join_stock, "an elastic job cannot have stock torch.distributed ranks");
  const auto take_state = [&](Group& grown, int64_t member_count) {
    replica_.give_to_newcomers(grown, member_count, true);
  };
  move_to(is_newcomer_ ? join_group(store_, options_.group, take_state)
                       : form_group(store, rank, size, options_.group));
  exclusively([&] { settle(Occasion::kAdmitting); });
}

// ---- Changing the group ----

bool Job::can_recover_from(const Error& error) const {
  const Health& health = group()->team().health();
  return is_loss(error) && error.fields().operation != "shrink" &&
         (health.failure() || health.gone().any_lost());
}

// Returns false if that was one retry too many.
bool Job::regroup_after(const Error& error) {
  move_to(shrink_group(*group(), default_timeout(options_.group)));
  retries_ = group()->team().peer_table().lost_ranks().empty() ? retries_ + 1 : 0;
  if (retries_ > kMaxRetries) return false;
  if (retries_ > 0) {
    warn(DDP_WARNING_RECOVERY, concat("no rank was lost; retry ", retries_, " of ", kMaxRetries,
                                      " after: ", error.what()));
  }
  return true;
}

// Returns whether `body` has succeeded. After a loss it returns false, with a new group.
template <class Body>
bool Job::survives(const Body& body) {
  try {
    body();
    return true;
  } catch (const AgreedError&) {
    throw;
  } catch (const Error& error) {
    if (!can_recover_from(error) || !regroup_after(error)) throw;
    return false;
  }
}

void Job::move_to(std::shared_ptr<Group> group) {
  is_aligned_ = false;
  inspected_hash_ = 0;
  is_admission_due_ = false;
  has_worked_in_group_ = !group_.group && !is_newcomer_;
  if (const auto old = std::exchange(group_.group, std::move(group))) old->remove_user();
}

void Job::align() {
  const int64_t step_before = step();
  replica_.align(*group());
  if (saved_step_ < 0) {
    saved_step_ = step();
  } else if (step() < step_before) {
    warn(DDP_WARNING_RECOVERY,
         concat("a rank was lost after step ", step_before, " had changed the state, so the job ",
                "has gone back to its copy of step ", step()));
  }
  const std::vector<int64_t> calls =
      all_gather(*group(), last_call_.number, "counting the job's calls");
  if (const auto [least, most] = std::ranges::minmax_element(calls); *least != *most) {
    last_call_ = broadcast_message(*group(), last_call_, most - calls.begin());
  }
  try {
    options_.on_group(group());
  } catch (const Error& error) {
    if (error.code() != DDP_ERROR_MISMATCH) throw;
    // The members have agreed before, so it is the newcomers that must go. That fails the barrier.
    const auto are_new =
        all_gather(*group(), static_cast<uint8_t>(is_newcomer_), "finding newcomers");
    if (!is_newcomer_ && std::ranges::max(are_new) != 0)
      barrier(*group(), "turning newcomers away");
    throw;
  }
  is_aligned_ = may_be_apart_ = true;
}

// Returns whether the group has changed.
bool Job::admit() {
  const bool may_wait = group()->size() < options_.min_size;
  const auto give_state = [&](Group& grown, int64_t member_count) {
    const LongWork work(*group());
    replica_.give_to_newcomers(grown, member_count, may_wait);
  };
  is_anybody_waiting_ = false;
  std::shared_ptr<Group> next = admit_newcomers(*group(), store_, give_state);
  if (next) move_to(std::move(next));
  return !is_aligned_;
}

// ---- Between steps ----

// Returns once the ranks have one state, and have saved it if that is due. If all are admitting,
// they have also let newcomers in, and are enough for a step.
void Job::settle(Occasion occasion) {
  Deadline for_min_size(options_.group.timeout);
  for (bool is_settled = false; !is_settled;) {
    const bool has_succeeded = survives([&] {
      if (!is_aligned_) align();
      const std::vector<Report> reports =
          all_gather(*group(), make_report(occasion, for_min_size), "the end of a step",
                     default_patience(options_.group));
      if (occasion == Occasion::kStepFinished) {
        occasion = Occasion::kStepEnded;
        note_work_done();
      }
      is_settled = act_on(reports);
    });
    if (has_succeeded || occasion != Occasion::kStepFinished) continue;
    occasion = Occasion::kStepEnded;
    if (std::ranges::count(group()->team().peer_table().lost_ranks(), 0) > 0) {
      report_unfinished(step() - 1);
    }
  }
}

void Job::note_work_done() {
  if (!std::exchange(has_worked_in_group_, true) && step() > 0) report_finished(step() - 1);
}

Job::Report Job::make_report(Occasion occasion, Deadline& for_min_size) {
  const bool decides = group()->rank() == 0;
  is_anybody_waiting_ = decides && (is_anybody_waiting_ || has_newcomers(*group(), store_));
  return {.saved_step = is_newcomer_ ? -1 : saved_step_,
          .inspected_hash = std::exchange(inspected_hash_, 0),
          .occasion = occasion,
          .needs_copies = needs_copies_,
          .wants_stop = wants_stop_,
          .wants_inspection = decides && Clock::now() >= next_inspection_,
          .has_newcomers = is_anybody_waiting_,
          .has_waited_enough = group()->size() < options_.min_size && for_min_size.expired(),
          .padding = {}};
}

// Returns false if the ranks must exchange reports again.
bool Job::act_on(const std::vector<Report>& reports) {
  const auto any = [&](bool Report::* flag) { return std::ranges::any_of(reports, flag); };
  needs_copies_ = any(&Report::needs_copies);
  is_inspection_due_ = reports[0].wants_inspection;
  const auto [least, most] = std::ranges::minmax(reports, {}, &Report::inspected_hash);
  if (least.inspected_hash != 0 && least.inspected_hash != most.inspected_hash) {
    replica_.learn_differences(*group());
  }
  if (is_checkpoint_due(reports)) save_checkpoint();
  is_admission_due_ = false;
  // The function that on_one_rank was given, which may be the job's last work, comes first.
  if (std::ranges::count(reports, Occasion::kInCall, &Report::occasion) > 0) return true;
  if (reports[group()->rank()].wants_stop) {
    // The group is not failed here, since the others may not have ended the last call yet.
    end_ = Error(DDP_ERROR_INTERRUPTED,
                 {"this rank was asked to stop, and has done so at step ", step()});
    throw AgreedError(*end_);
  }
  // The next exchange fails once those ranks have left.
  if (any(&Report::wants_stop)) return false;
  // A loss can leave only some ranks admitting. That is then put off until all begin a step.
  const auto admitting = std::ranges::count(reports, Occasion::kAdmitting, &Report::occasion);
  if (admitting < group()->size()) {
    is_admission_due_ =
        admitting == 0 && (reports[0].has_newcomers || group()->size() < options_.min_size);
    return true;
  }
  if (reports[0].has_newcomers && admit()) return false;
  if (group()->size() >= options_.min_size) return true;
  if (reports[0].has_waited_enough) {
    throw AgreedError(
        Error(DDP_ERROR_TIMEOUT,
              {"the job has ", group()->size(), " of the ", options_.min_size,
               " ranks of min_size, and no more came within ", describe(options_.group.timeout)}));
  }
  poll_interrupt();
  std::this_thread::sleep_for(Millis(20));
  return false;
}

bool Job::is_checkpoint_due(const std::vector<Report>& reports) const {
  if (!replica_.has_checkpoints()) return false;
  const int64_t saved = std::ranges::max(reports, {}, &Report::saved_step).saved_step;
  const int64_t every =
      std::ranges::any_of(reports, &Report::wants_stop) ? 1 : options_.checkpoint_every;
  return saved >= 0 && step() / every > saved / every;
}

void Job::save_checkpoint() {
  if (const std::optional<Error> failure = replica_.save_checkpoint(*group()))
    throw AgreedError(*failure);
  saved_step_ = step();
}

void Job::admit_if_due() {
  require(!is_in_step_, "newcomers cannot be admitted inside a step");
  exclusively([&] {
    if (is_admission_due_) settle(Occasion::kAdmitting);
  });
}

// ---- A step ----

void Job::begin_step() {
  require(!is_in_step_, "a step cannot begin inside another");
  exclusively([&] {
    try {
      prepare_step();
    } catch (const Error& error) {
      // The group has failed, so the step's first collective will, and its end then recovers.
      if (!can_recover_from(error)) throw;
      if (needs_copies_) replica_.copy_state();
    }
    is_in_step_ = true;
    changed_at_.reset();
  });
}

void Job::prepare_step() {
  // The first steps show most of what a program does. Later inspections take 0.5% of the time.
  constexpr int64_t kFirstInspections = 32;
  constexpr Millis kLongestFirstInspection{50};
  constexpr int kPauseFactor = 200;
  if (is_admission_due_) settle(Occasion::kAdmitting);
  while (may_be_apart_ || group()->size() < options_.min_size) {
    if (!may_be_apart_) {
      settle(Occasion::kAdmitting);
    } else if (!meet_in_call(nullptr)) {
      may_be_apart_ = is_newcomer_ = false;
    }
  }
  if (!std::exchange(is_inspection_due_, false)) {
    if (needs_copies_) replica_.copy_state();
    return;
  }
  const LongWork work(*group());
  const Clock::time_point start = Clock::now();
  inspected_hash_ = replica_.inspect(needs_copies_);
  const Clock::duration cost = Clock::now() - start;
  const bool is_free = ++inspections_ < kFirstInspections && cost < kLongestFirstInspection;
  next_inspection_ = start + (is_free ? 0 : kPauseFactor) * cost;
  Request request(Op::kBarrier);
  request.label = "the start of a step";
  request.patience = default_patience(options_.group);
  request.depends_on_timing = true;
  group()->run(request);
}

void Job::mark_changed() {
  if (is_in_step_ && !changed_at_) changed_at_ = calls_made(*group());
}

bool Job::end_step(const std::optional<Error>& failure) {
  require(is_in_step_, "no step has begun");
  return exclusively([&] {
    is_in_step_ = false;
    if (changed_at_ && (failure || *changed_at_ != calls_made(*group()))) {
      needs_copies_ = true;
    }
    if (!failure) {
      replica_.count_step();
      retries_ = 0;
      settle(Occasion::kStepFinished);
      return true;
    }
    const bool may_have_changed = changed_at_ || !options_.reports_changes;
    if (!can_recover_from(*failure)) {
      if (may_have_changed && !replica_.undo_step()) {
        end_ = Error(DDP_ERROR_INVALID_ARGUMENT,
                     {"the job cannot go on, because step ", step(),
                      " failed after it had changed the state: ", failure->text()});
      }
      return false;
    }
    if (may_have_changed) replica_.spoil();
    if (!regroup_after(*failure)) {
      end_ = failure;
      return false;
    }
    settle(Occasion::kStepEnded);
    return true;
  });
}

// ---- Work for one rank ----

std::string Job::on_one_rank(const Function& function) {
  return exclusively([&] {
    const int64_t number = last_call_.number + 1;
    has_newcomers_result_ = false;
    if (is_in_step_) {
      // The end of the step recovers from a loss.
      if (const auto error = catch_error([&] { meet_in_call(&function); })) {
        if (can_recover_from(*error)) throw AgreedError(*error);
        throw Error(*error);
      }
    } else {
      while (last_call_.number < number && !survives([&] { meet_in_call(&function); })) {
        settle(Occasion::kInCall);
      }
    }
    if (last_call_.number < number || (is_newcomer_ && !has_newcomers_result_))
      return std::string();
    if (last_call_.error) throw AgreedError(last_call_.error->unpack());
    note_work_done();
    return last_call_.result;
  });
}

// Every rank calls, with a null function if it is about to begin a step. Returns whether any rank
// had a function. A newcomer's is not run while others are at a step: they have passed that call.
bool Job::meet_in_call(const Function* function) {
  enum Role : uint8_t { kMember, kNewcomer, kAtStep };
  const Role mine = function == nullptr ? kAtStep : is_newcomer_ ? kNewcomer : kMember;
  const std::vector<Role> roles = all_gather(*group(), mine, "on_one_rank, or the start of a step");
  const auto first = std::ranges::min_element(roles);
  if (*first == kAtStep) return false;
  if (*first == kNewcomer && std::ranges::count(roles, kAtStep) > 0) return true;

  has_newcomers_result_ = *first == kNewcomer;
  const int64_t runner = first - roles.begin();
  if (function != nullptr && group()->rank() == runner) {
    const LongWork work(*group());
    LastCall call{last_call_.number + 1, {}, {}};
    if (const auto error = catch_error([&] { call.result = (*function)(); })) {
      if (error->code() == DDP_ERROR_INTERRUPTED) throw Error(*error);
      call.error = PackedError(*error);
    }
    last_call_ = std::move(call);
  }
  barrier(*group(), "on_one_rank", kForever);
  last_call_ = broadcast_message(*group(), last_call_, runner);
  // No step may follow, at whose end a request to stop would be seen.
  if (replica_.has_checkpoints() && !is_in_step_) {
    const uint8_t wants_save = wants_stop_ && step() > saved_step_ ? 1 : 0;
    if (std::ranges::max(all_gather(*group(), wants_save, "on_one_rank")) != 0) save_checkpoint();
  }
  return true;
}

}  // namespace ddpffi
