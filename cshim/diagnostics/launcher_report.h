// Tells `ddpffi run` when this process suffers from another's fault, so that it can name the cause
// whatever language the ranks are in. Under any other launcher these do nothing.
//
// DDPFFI_FAULT_REPORT holds this process's rank and the path of the launcher's memory file. Each
// report is a line of that file: "RANK STATE [RANK AT FAULT ...]", in the launcher's numbers.
#pragma once

#include "base/error.h"

namespace ddpffi {

// This process's rank as the launcher counts, which may differ from its rank in any group, or -1.
int64_t launched_rank();

// A group has failed. The state is "late" after a timeout, and else "lost".
void report_group_failure(DdpErrorCode code, const Ranks& launched_ranks_at_fault) noexcept;
// The same for ranks that could not meet, if their numbers are known to be the launcher's.
// `job_ranks` has those of a subgroup's members, and is empty for what may be the whole job.
void report_meeting_failure(const Error& error, int64_t rank, int64_t size, const Ranks& job_ranks);
// An error is leaving the library. That of a bystander gives the state "bystander".
void report_error(const Error& error) noexcept;
// A group is forming, so the process has outlived what it reported. The state is "well".
void report_recovery() noexcept;
// A group has formed. The first time, and the first after a failure, give the state "member",
// followed by this process's id.
void report_membership() noexcept;
// What a shrink made of another process. The state is followed by its rank and its id.
enum class Fate : uint8_t {
  kDropped,   // "dropped": the rest go on without it, though it may be running.
  kOutlived,  // "outlived": the rest go on, as it has exited or left.
  kSilent,    // "silent": it did not answer, and without it there was no majority.
};
void report_fate(Fate fate, int64_t launched_rank, int64_t pid) noexcept;

}  // namespace ddpffi
