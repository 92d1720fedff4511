// Tells `ddpffi run` when this process suffers from another's fault, so that it can name the cause
// whatever language the ranks are in. Under any other launcher these do nothing.
//
// DDPFFI_FAULT_REPORT holds this process's rank and the path of the launcher's memory file. Each
// report appends the line "RANK vVERSION:KIND PID [RANK ...]", with ranks as the launcher numbers
// them. The first rank is this process's, and so is the PID unless stated otherwise. The parser is
// ddpffi/_launch/reports.py, which ignores the lines of any other version and says so.
#pragma once

#include "base/error.h"

namespace ddpffi {

// This process's rank as the launcher counts, which may differ from its rank in any group, or -1.
int64_t launched_rank();

// "timed_out" or "lost_peer", with the ranks at fault: a group has failed.
void report_group_failure(DdpErrorCode code, const Ranks& launched_ranks_at_fault) noexcept;
// The same for a failed rendezvous, if the launcher's numbers for its ranks are known. `job_ranks`
// has those numbers for a subgroup, and is empty for a group that may be the whole job.
void report_rendezvous_failure(const Error& error, int64_t rank, int64_t size,
                               const Ranks& job_ranks);
// "bystander", if `error` is a bystander's. Called for each error that leaves the library.
void report_error(const Error& error) noexcept;
// "regrouping": a new group is forming, so the failures reported so far no longer count.
void report_recovery() noexcept;
// "member": a group has formed. Only the first group, and the first after a failure, are reported.
void report_membership() noexcept;
// Why a shrink left another process out. The report has that process's PID and rank.
enum class EndReason : uint8_t {
  kDropped,   // "dropped": the rest go on without it, though it may be running.
  kDeparted,  // "departed": the rest go on, because it has exited or left.
  kSilent,    // "silent": it did not answer, and without it there was no majority.
};
void report_end_reason(EndReason end_reason, int64_t launched_rank, int64_t pid) noexcept;
// "unfinished", with a step in place of ranks: an elastic job counted that step, but lost its rank
// 0 in it. What that rank alone was to do, such as saving, may be undone. "finished", with the last
// finished step: the job has completed a step or an on_one_rank in a new group.
void report_unfinished(int64_t step) noexcept;
void report_finished(int64_t step) noexcept;

}  // namespace ddpffi
