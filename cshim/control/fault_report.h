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
// An error is leaving the library. That of a bystander gives the state "bystander".
void report_error(const Error& error) noexcept;
// A group is forming, so the process has outlived what it reported. The state is "well".
void report_recovery() noexcept;
// A group has formed. The first time gives the state "member", followed by this process's id.
void report_membership() noexcept;
// A group has shrunk, and left out a process that may be running: "dropped", its rank and its id.
void report_dropped(int64_t launched_rank, int64_t pid) noexcept;

}  // namespace ddpffi
