// A process group: checks each call, runs calls in order, and names the cause of any failure.
#pragma once

#include "base/executor.h"
#include "collective/validator.h"
#include "gpu/backend.h"
#include "group/call_context.h"
#include "group/sequencer.h"
#include "p2p/interface.h"
#include "work/completions.h"
#include "work/work.h"

namespace ddpffi {

class JoinQueue;

// DdpGroupOptions, checked.
struct GroupOptions {
  // In lower case.
  std::string backend = "auto";
  Millis timeout = kDefaultTimeout;
  bool check = true;
  bool join_stock = false;
  bool skip_nccl = false;
  bool skip_job_check = false;
  // The GPU that the group is bound to.
  std::optional<int32_t> cuda_device;

  bool uses_nccl() const {
    return !join_stock && !skip_nccl && (backend == "auto" || backend == "nccl");
  }
};

// Whether pending collectives and sends get the group's timeout to finish, or only a second.
enum class Closing : uint8_t { kClean, kOnError };

class Group final : public std::enable_shared_from_this<Group>, private Work::ProgressSource {
 public:
  // Use the functions of create.h.
  Group(std::unique_ptr<Transport> transport, GroupOptions options);
  ~Group() { close(Closing::kOnError); }

  int64_t rank() const { return team_.rank(); }
  int64_t size() const { return team_.size(); }
  const Team& team() const { return team_; }
  const char* backend() const { return options_.backend == "nccl" ? "nccl" : transport_->name(); }
  const GroupOptions& options() const { return options_; }
  const Ranks& own_host() const;
  const Ranks& global_ranks() const { return peer_table_.global_ranks(); }
  Completions& completions() { return *completions_; }
  const std::shared_ptr<UnreportedFailures>& unreported() const { return unreported_; }
  RecentPasses& recent_passes() { return recent_passes_; }
  // For elastic/, which keeps here what it knows of waiting newcomers. Only in a collective call.
  std::shared_ptr<JoinQueue>& join_queue() { return join_queue_; }
  // Records the calling thread in a collective's request and announces the call, both only once.
  void note_caller(Request& request, bool is_behind_blocking_call = false);
  // Throws the failure of work that was dropped without a wait, once.
  void throw_if_dropped_work_failed();

  // Blocks. Returns a receive's sender.
  int64_t run(Request& request);
  std::shared_ptr<Work> start(Request&& request);
  // How soon a collective should start if nobody waits for it.
  Executor::Schedule schedule_for(const Request& request) const;
  // For a thread that waits for `work`: runs the collectives that are queued in `executor`, up to
  // that one, as long as the peers are ready for each.
  void run_queued(Executor& executor, const Work& work, bool may_block);
  // The pending collectives that were made through torch.distributed. Each gets its sequence number
  // only when it runs, so any other collective first waits for all of them.
  Executor& c10d_jobs() { return c10d_jobs_; }
  // Returns at once if called from one of those jobs. An interrupt fails the group.
  void wait_for_c10d_jobs();
  // Stands in for a collective that could not be made, so that the peers' call fails with `reason`.
  void refuse(const std::string& reason);
  // The same for any request. Returns false for a send or receive with no valid rank and tag.
  bool refuse(const Request& request, const std::string& reason);
  // Returns what `body` does, which prepares `request`, or some collective if that is null. If it
  // throws, this refuses the call and rethrows, so that the peers do not wait for it.
  template <class Body>
  auto or_refuse(const Body& body, const Request* request = nullptr) {
    try {
      return body();
    } catch (...) {
      const std::string reason = current_error().what();
      request != nullptr ? static_cast<void>(refuse(*request, reason)) : refuse(reason);
      throw;
    }
  }
  // These count collectives only.
  uint64_t refusal_count() const { return refusal_count_; }
  uint64_t mismatch_count() const { return mismatch_count_; }

  // A blocking collective that no Request describes. `body` runs once all ranks have given the same
  // `description`, or at once if calls are not compared. `name` must be a string literal.
  void run_custom(const char* name, const std::string& description,
                  const std::function<void(Transport&, Call&)>& body);
  // Every rank calls with the same size. Returns memory that an all-reduce need not copy, or null.
  std::shared_ptr<std::byte> allocate_shared(const std::string& description, size_t size);

  // Fails the group for good, here and on the peers. Returns its first failure.
  Error fail(const Error& error) { return peer_table_.fail(error); }
  void abort();
  // Makes `other` fail when this group does.
  void share_failure_with(const std::shared_ptr<Group>& other);

  // A group starts with one user, its owner, and closes when its last user is removed. Calls in
  // progress are not users: they keep the object alive, but closing ends them.
  void add_user() { ++users_; }
  // If this closes the group and work is lost, the process's exit reports it.
  void remove_user();
  // Ends the owner's calls, even if other users remain. Returns the failure of any work that has
  // not been reported to the program.
  std::optional<Error> remove_owner(Closing how);
  // Whether the group has failed, or its owner has been removed.
  bool is_spent() const { return owner_has_left_ || team_.health().failure(); }
  // Lets pending work finish, cancels unmatched receives, and fails the group if anything is left.
  // Unless `for_all_users`, it leaves alone the messages sent or received through
  // torch.distributed. Returns the error of an interrupt that cut this short.
  std::optional<Error> finish_work(Closing how, bool for_all_users = true);
  std::optional<Error> close(Closing how = Closing::kClean);
  bool transfers_have_settled() const { return p2p_->settled(); }

  struct Pending {
    // Whether a collective is queued or running.
    bool has_calls;
    // The thread that runs one, or 0.
    pthread_t runner;
    Millis call_timeout;
    P2p::Backlog messages;
  };
  // Returns nothing once this rank has left the group.
  std::optional<Pending> pending();

 private:
  void prepare(Request& request);
  void begin_collective();
  template <class Body>
  auto reporting_errors(bool reaches_program, const Body& body);
  int64_t run_transfer(const Request& request);
  // If `work` is not null, a mismatch finishes it and is not thrown.
  void execute(uint64_t ticket, const Request& request, Work* work = nullptr);
  std::unique_ptr<CallContext> context_for(const Call& call, ThreadSwitch thread_switch,
                                           bool with_passes);
  std::optional<Error> find_mismatch(Call& call, const CallContext* context, const Claim& claim);
  template <class Body, class MakeClaim>
  std::optional<Error> run_compared(Call& call, const CallContext* context, const Body& body,
                                    const MakeClaim& make_claim);
  template <class Body>
  void run_in_sequence(uint64_t ticket, Call& call, const CallRecord& record, Ticks queued_at,
                       Work* work, const Body& body);
  std::optional<Error> run_refusal(Call& call, const std::string& reason);
  std::optional<Error> refuse_for_dropped_work(Call& call);
  std::shared_ptr<Work> start_collective(const std::shared_ptr<Request>& request);
  std::shared_ptr<Work> start_transfer(std::shared_ptr<Request> request, bool is_awaited);
  template <class Job>
  void enqueue(Job job, Executor::Schedule schedule = Executor::kOwnThread);
  void progress(Work& work, bool may_block) override { run_queued(worker_, work, may_block); }
  void progress_in_background() override { worker_.wake(); }
  void on_trouble();

  const std::unique_ptr<Transport> transport_;
  const GroupOptions options_;
  const Team& team_ = transport_->team();
  PeerTable& peer_table_ = team_.peer_table();
  GpuBackend gpu_{team_, options_.uses_nccl(), options_.cuda_device};

  Sequencer sequencer_;
  std::recursive_mutex enqueuing_;
  Executor worker_{"ddpffi-work"};
  const std::shared_ptr<Executor> notifier_ = std::make_shared<Executor>("ddpffi-notify");
  const std::shared_ptr<Completions> completions_ = std::make_shared<Completions>();
  const std::shared_ptr<UnreportedFailures> unreported_ = std::make_shared<UnreportedFailures>();
  std::unique_ptr<P2p> p2p_;
  Callers callers_;
  RecentPasses recent_passes_;
  std::shared_ptr<JoinQueue> join_queue_;
  // Asynchronous collectives that have not ended.
  std::atomic<int64_t> pending_collectives_{0};
  std::atomic<uint64_t> refusal_count_{0};
  std::atomic<uint64_t> mismatch_count_{0};
  std::atomic<int> users_{1};
  std::atomic<bool> owner_has_left_{false};
  std::atomic<bool> closed_{false};

  std::mutex mutex_;
  // The text of the last refusal, until the peers have received it.
  std::string pending_refusal_;
  std::vector<std::weak_ptr<Group>> sharing_failure_;
  // This is the last member, and so is destroyed first, since its jobs use the others.
  Executor c10d_jobs_{"ddpffi-c10d"};
};

}  // namespace ddpffi
