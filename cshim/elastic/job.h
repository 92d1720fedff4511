// A job that goes on, step by step, when ranks are lost or join. See the Job_* functions.
//
// Every step ends with an exchange of small reports, and so does every recovery. Ranks that a loss
// has caught at different points of their programs therefore all meet again in that exchange.
#pragma once

#include "elastic/replica.h"
#include "store/store.h"

namespace ddpffi {

// DdpJobOptions, checked.
struct JobOptions {
  GroupOptions group;
  int64_t step = 0;
  int64_t min_size = 1;
  std::optional<std::string> checkpoint;
  int64_t checkpoint_every = 1000;
  std::string settings;
  bool reports_changes = false;
  StateCallbacks state;
  // Runs on every rank of each new group, once all have the same state.
  std::function<void(const std::shared_ptr<Group>&)> on_group;
};

class Job {
 public:
  // Returns the function's result.
  using Function = std::function<std::string()>;

  // With a `size` of 0, this process joins.
  Job(const std::shared_ptr<Store>& store, int64_t rank, int64_t size, JobOptions options);

  const std::shared_ptr<Group>& group() const { return group_.group; }
  int64_t step() const { return replica_.step(); }

  void admit_if_due();
  void begin_step();
  void mark_changed();
  // Returns false, and does not recover, if `failure` is not a loss or is one too many.
  bool end_step(const std::optional<Error>& failure);
  std::string on_one_rank(const Function& function);
  void request_stop() { wants_stop_ = true; }

 private:
  // The job is one of its group's users.
  struct HeldGroup {
    HeldGroup() = default;
    HeldGroup(const HeldGroup&) = delete;
    HeldGroup& operator=(const HeldGroup&) = delete;
    ~HeldGroup() {
      if (group) group->remove_user();
    }

    std::shared_ptr<Group> group;
  };
  // The outcome of the last function that on_one_rank has run, and how many it has run.
  struct LastCall {
    auto fields() { return std::tie(number, result, error); }

    int64_t number = 0;
    std::string result;
    std::optional<PackedError> error;
  };
  struct Report;
  // Why settle() is called.
  enum class Occasion : uint8_t { kStepFinished, kStepEnded, kInCall, kAdmitting };

  template <class Body>
  auto exclusively(const Body& body);
  template <class Body>
  bool survives(const Body& body);
  bool can_recover_from(const Error& error) const;
  bool regroup_after(const Error& error);
  void move_to(std::shared_ptr<Group> group);

  void settle(Occasion occasion);
  void align();
  Report make_report(Occasion occasion, Deadline& for_min_size);
  bool act_on(const std::vector<Report>& reports);
  bool admit();
  bool is_checkpoint_due(const std::vector<Report>& reports) const;

  void save_checkpoint();

  void prepare_step();
  bool meet_in_call(const Function* function);
  void note_work_done();

  const JobOptions options_;
  const Store store_;
  Replica replica_;
  HeldGroup group_;
  std::atomic<bool> is_in_call_{false};
  std::atomic<bool> wants_stop_{false};
  // Set once the job cannot go on in this process.
  std::optional<Error> end_;

  bool is_aligned_ = false;
  // After a change, ranks may be at different points of their programs until all begin a step.
  bool may_be_apart_ = true;
  // This rank has joined, and has yet to begin a step with the others.
  bool is_newcomer_ = false;
  int retries_ = 0;
  int64_t saved_step_ = -1;
  // The same on all ranks. Only rank 0 knows that somebody waits.
  bool is_admission_due_ = false;
  bool is_anybody_waiting_ = false;
  // See report_finished.
  bool has_worked_in_group_ = true;
  LastCall last_call_;
  // A newcomer cannot tell whether its call is the one that members make, so it takes only this.
  bool has_newcomers_result_ = false;

  bool is_in_step_ = false;
  // How many calls the group had made when this step first changed the state.
  std::optional<int64_t> changed_at_;
  // Some step has changed the state before its last collective, so each step needs a copy.
  bool needs_copies_;
  bool is_inspection_due_ = false;
  uint64_t inspected_hash_ = 0;
  int64_t inspections_ = 0;
  Clock::time_point next_inspection_;
};

}  // namespace ddpffi
