// A process group: checks each call, runs calls in order, and turns any failure into a named one.
#pragma once

#include "collective/request.h"
#include "gpu/backend.h"
#include "group/backlog.h"
#include "group/call_context.h"
#include "group/completions.h"
#include "group/mailbox.h"
#include "group/turns.h"
#include "group/work.h"

namespace ddpffi {

// DdpGroupOptions, checked.
struct GroupOptions {
  // In lower case.
  std::string backend = "auto";
  Millis timeout = kDefaultTimeout;
  bool check = true;
  bool join_stock = false;
  bool skip_nccl = false;
  // The GPU that the group is bound to.
  std::optional<int32_t> cuda_device;

  bool uses_nccl() const {
    return !join_stock && !skip_nccl && (backend == "auto" || backend == "nccl");
  }
};

// Whether pending collectives and sends get the group's timeout to finish, or only a second.
enum class Closing : uint8_t { kClean, kOnError };

class Group final : public std::enable_shared_from_this<Group>, private Work::Doer {
 public:
  // Use the functions of formation.h.
  Group(std::unique_ptr<Transport> transport, GroupOptions options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { close(Closing::kOnError); }

  int64_t rank() const { return team_.rank(); }
  int64_t size() const { return team_.size(); }
  const Team& team() const { return team_; }
  const char* backend() const { return options_.backend == "nccl" ? "nccl" : transport_->name(); }
  const GroupOptions& options() const { return options_; }
  const Ranks& own_host() const;
  const Ranks& global_ranks() const { return roster_.global_ranks(); }
  Completions& completions() { return *completions_; }
  const std::shared_ptr<UnreportedFailures>& unreported() const { return unreported_; }
  RecentPasses& recent_passes() { return recent_passes_; }
  // For a collective, on the thread that makes it. Only the first time counts.
  void note_caller(Request& request, bool is_behind_blocking_call = false);
  // Throws the failure of work that was dropped without a wait, once.
  void throw_if_dropped_work_failed();

  // Blocks. Returns a receive's sender.
  int64_t run(Request& request);
  std::shared_ptr<Work> start(Request request);
  // How soon a collective should start if nobody waits for it.
  Backlog::Pace pace_of(const Request& request) const;
  // For a thread that waits for `work`: runs a backlog of this group's collectives up to that one,
  // as long as the peers are there for them.
  void run_backlog(Backlog& backlog, const Work& work, bool may_block);
  // Stock torch.distributed's pending collectives, which take their turns only as they run. Any
  // other collective first waits for them.
  Backlog& c10d_jobs() { return c10d_jobs_; }
  // Returns at once inside one of them. An interrupt fails the group.
  void wait_for_c10d_jobs();
  // Takes the turn of a collective that could not be made, so that the peers hear why.
  void refuse(const std::string& reason);
  // The same for any request. Returns false for a send or receive with no valid rank and tag.
  bool refuse(const Request& request, const std::string& reason);
  // Of collectives, so far.
  uint64_t refusal_count() const { return refusal_count_; }
  uint64_t mismatch_count() const { return mismatch_count_; }

  // A blocking collective that is no Request. `body` runs once all ranks have turned out to give
  // the same `description`, unless calls are not compared. `name` is a literal.
  void run_custom(const char* name, const std::string& description,
                  const std::function<void(Transport&, Call&)>& body);
  // Every rank calls with one size. Memory that an all-reduce need not copy, or else null.
  std::shared_ptr<std::byte> allocate_shared(const std::string& description, size_t size);

  // Fails the group for good, here and on the peers. Returns its first failure.
  Error fail(const Error& error) { return roster_.fail(error); }
  void abort();
  // Makes `other` fail when this group does.
  void share_failure_with(const std::shared_ptr<Group>& other);

  // A group starts with one user, and closes when its last has gone. Calls in progress are not
  // users: they keep the object alive, but closing ends them.
  void add_user() { ++users_; }
  // If that closes the group and loses work, the process's exit reports it.
  void remove_user();
  // For the user that the group started with. Its calls end, even if other users remain. Returns
  // the failure of any work that the program has not heard of.
  std::optional<Error> disown(Closing how);
  // Whether it has failed, or lives on only for later users.
  bool is_spent() const { return disowned_ || team_.health().failure(); }
  // Lets pending work finish, cancels unmatched receives, and fails the group if anything is left.
  // Returns the error of an interrupt that cut this short.
  std::optional<Error> finish_work(Closing how) { return finish_work(how, true); }
  std::optional<Error> close(Closing how = Closing::kClean);
  bool transfers_have_settled() const { return mailbox_->settled(); }

 private:
  void prepare(Request& request);
  void begin_collective();
  template <class Body>
  auto reporting_errors(bool reaches_program, const Body& body);
  int64_t run_transfer(const Request& request);
  // With `work`, a mismatch finishes that and is not thrown.
  void execute(uint64_t ticket, const Request& request, Work* work = nullptr);
  std::unique_ptr<CallContext> context_for(const Call& call, ThreadSwitch thread_switch,
                                           bool with_passes);
  std::optional<Error> find_mismatch(Call& call, const CallContext* context, const Claim& claim);
  template <class Body, class MakeClaim>
  std::optional<Error> run_compared(Call& call, const CallContext* context, const Body& body,
                                    const MakeClaim& make_claim);
  template <class Body>
  void take_turn(uint64_t ticket, Call& call, const CallRecord& record, Work* work,
                 const Body& body);
  std::optional<Error> refuse_for_dropped_work(Call& call);
  // Unless `for_all_users`, only the first user's work.
  std::optional<Error> finish_work(Closing how, bool for_all_users);
  std::shared_ptr<Work> start_collective(Request request);
  std::shared_ptr<Work> start_transfer(Request request, bool is_awaited);
  template <class Job>
  void enqueue(Job job, Backlog::Pace pace);
  void lend_a_hand(Work& work, bool may_block) override { run_backlog(worker_, work, may_block); }
  void hurry() override { worker_.hurry(); }
  void on_trouble();

  const std::unique_ptr<Transport> transport_;
  const GroupOptions options_;
  const bool is_on_shm_ = std::string_view(transport_->name()) == "shm";
  const Team& team_ = transport_->team();
  Roster& roster_ = team_.roster();
  GpuBackend gpu_{team_, cuda() != nullptr && options_.uses_nccl(), options_.cuda_device};

  Turns turns_;
  std::recursive_mutex enqueuing_;
  Backlog worker_{"ddpffi-work"};
  const std::shared_ptr<SerialQueue> notifier_ = std::make_shared<SerialQueue>("ddpffi-notify");
  const std::shared_ptr<Completions> completions_ = std::make_shared<Completions>();
  const std::shared_ptr<UnreportedFailures> unreported_ = std::make_shared<UnreportedFailures>();
  std::unique_ptr<Mailbox> mailbox_;
  Callers callers_;
  RecentPasses recent_passes_;
  // Asynchronous collectives that have not ended.
  std::atomic<int64_t> pending_collectives_{0};
  std::atomic<uint64_t> refusal_count_{0};
  std::atomic<uint64_t> mismatch_count_{0};
  std::atomic<int> users_{1};
  std::atomic<bool> disowned_{false};
  std::atomic<bool> closed_{false};

  std::mutex mutex_;
  // The last refusal, until the peers have heard it.
  std::string unheard_refusal_;
  std::vector<std::weak_ptr<Group>> sharing_failure_;
  // Last, since its jobs use the rest.
  Backlog c10d_jobs_{"ddpffi-lane"};
};

}  // namespace ddpffi
