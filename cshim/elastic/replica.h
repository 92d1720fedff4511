// One rank's share in an elastic job's state: which step it is at, and how it gets to the others'.
#pragma once

#include "elastic/checkpoint.h"
#include "group/group.h"

namespace ddpffi {

// While this lasts, the other ranks wait for this one however long it takes, even to shrink.
class LongWork {
 public:
  explicit LongWork(const Group& group) : table_(group.team().shared_peer_table()) {
    table_->set_working(true);
  }
  LongWork(const LongWork&) = delete;
  LongWork& operator=(const LongWork&) = delete;
  ~LongWork() { table_->set_working(false); }

 private:
  std::shared_ptr<PeerTable> table_;
};

class Replica {
 public:
  // `settings` must be equal on all ranks. The runtime's state is taken to be at `step`.
  Replica(StateCallbacks runtime, std::string settings, int64_t step,
          std::optional<CheckpointFolder> folder)
      : runtime_(std::move(runtime)),
        settings_(std::move(settings)),
        folder_(std::move(folder)),
        step_(step) {}

  int64_t step() const { return step_; }
  void count_step() { ++step_; }
  // Records that the state is part-way through a step, and so of no use.
  void spoil() { is_whole_ = false; }

  // Goes back to the start of this step. Returns false, and changes nothing, without a copy of it.
  bool undo_step();

  // Every rank calls. Afterwards all have the latest state that any of them had, or had a copy of.
  void align(Group& group);
  // The PrepareNewcomers of a job. With `may_wait`, a slow newcomer is not turned away.
  void give_to_newcomers(Group& grown, int64_t member_count, bool may_wait);

  // Keeps a copy of the state as it is now, to which align() can go back.
  void copy_state();
  // Does that too if the state is small or `must_copy`. Returns a hash of the entries that may
  // differ by rank, but are not known to. If the ranks' hashes differ, all call learn_differences.
  uint64_t inspect(bool must_copy);
  void learn_differences(Group& group);

  bool has_checkpoints() const { return folder_.has_value(); }
  // Every rank calls. Returns the error of a save that has failed, which is the same on all.
  std::optional<Error> save_checkpoint(Group& group);

 private:
  struct Claim;
  struct Header;

  void copy_state(const JobState& state);
  void restore_copy();
  void start_from_own_state();
  std::vector<OwnEntries> read_checkpoint(const Group& group, int64_t step);
  void spread(Group& group, Ranks holders);
  void take_own_entries(Group& group, const std::vector<OwnEntries>& by_rank, int64_t reader);
  std::string header_for(const JobState& state) const;
  void receive(Group& group, int64_t source);

  const StateCallbacks runtime_;
  const std::string settings_;
  const std::optional<CheckpointFolder> folder_;

  int64_t step_;
  bool is_whole_ = true;
  // False until the state has come from the job, or has been chosen for the job to start from.
  bool is_shared_ = false;
  // The newest checkpoint that a rank has begun to read. The job must not start before it.
  int64_t resumed_step_ = -1;
  Differences differences_;
  // The hashes that inspect() has combined.
  std::map<std::string, uint64_t> hashes_;

  JobState copy_;
  int64_t copy_step_ = -1;
};

}  // namespace ddpffi
