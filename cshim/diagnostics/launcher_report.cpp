#include "diagnostics/launcher_report.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "base/fd.h"
#include "base/process.h"
#include "base/variables.h"
#include "base/waiting.h"
#include "store/backend.h"

namespace ddpffi {
namespace {

constexpr const char* kReportVariable = "DDPFFI_FAULT_REPORT";
// Must equal VERSION in ddpffi/_launch/reports.py.
constexpr int kReportVersion = 2;
// Limits the file's growth when a program catches errors in a loop.
constexpr Millis kPauseBetweenErrors{10'000};
constexpr size_t kMaxRanksReported = 64;

std::atomic<bool> has_reported{false};
std::atomic<bool> is_known_member{false};
std::atomic<Clock::time_point> next_error_report{Clock::time_point::min()};

std::string report_setting() {
  return read_or_recall(std::string(), [] { return variable(kReportVariable).value_or(""); });
}

void report(const char* kind, const Ranks& ranks = {}, int64_t pid = getpid()) noexcept try {
  const std::string setting = report_setting();
  const int64_t rank = launched_rank();
  if (rank < 0) return;
  const char* path = &setting[setting.find(' ') + 1];
  const Fd file(open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY), "report");
  // In another PID namespace the path may name an unrelated file. The launcher's has these seals.
  if (fcntl(file.get(), F_GET_SEALS) != (F_SEAL_SEAL | F_SEAL_SHRINK)) return;
  std::string line = concat(rank, " v", kReportVersion, ':', kind, ' ', pid);
  for (size_t index = 0; index < std::min(ranks.size(), kMaxRanksReported); ++index) {
    if (ranks[index] >= 0) line += concat(' ', ranks[index]);
  }
  line += '\n';
  if (write(file.get(), line.data(), line.size()) > 0) has_reported = true;
} catch (...) {  // NOLINT(bugprone-empty-catch): the launcher then names the first rank to exit.
}

}  // namespace

int64_t launched_rank() {
  const std::string text = report_setting();
  const size_t space = text.find(' ');
  if (space == std::string_view::npos) return -1;
  return parse_integer(text.substr(0, space)).value_or(-1);
}

void report_group_failure(DdpErrorCode code, const Ranks& launched_ranks_at_fault) noexcept {
  is_known_member = false;
  report(code == DDP_ERROR_TIMEOUT ? "timed_out" : "lost_peer", launched_ranks_at_fault);
}

void report_rendezvous_failure(const Error& error, int64_t rank, int64_t size,
                               const Ranks& job_ranks) {
  if (error.code() != DDP_ERROR_TIMEOUT && error.code() != DDP_ERROR_PEER_LOST) return;
  if (job_ranks.empty()) {
    const std::string job_size = variable("WORLD_SIZE").value_or("");
    if (rank == launched_rank() && parse_integer(job_size) == size) {
      report_group_failure(error.code(), error.ranks());
    }
  } else if (std::ssize(job_ranks) == size && job_ranks[rank] == launched_rank()) {
    report_group_failure(error.code(), error.renumbered(job_ranks).ranks());
  }
}

void report_error(const Error& error) noexcept {
  if (!error.fields().is_bystander || Clock::now() < next_error_report.load()) return;
  next_error_report = Clock::now() + kPauseBetweenErrors;
  report("bystander");
}

void report_membership() noexcept {
  if (!is_known_member.exchange(true)) report("member");
}

void report_end_reason(EndReason end_reason, int64_t launched_rank, int64_t pid) noexcept {
  constexpr std::array kKinds{"dropped", "departed", "silent"};
  if (launched_rank >= 0) report(kKinds[static_cast<size_t>(end_reason)], {launched_rank}, pid);
}

void report_unfinished(int64_t step) noexcept { report("unfinished", {step}); }

void report_finished(int64_t step) noexcept { report("finished", {step}); }

void report_recovery() noexcept {
  if (!has_reported) return;
  report("regrouping");
  has_reported = false;
  next_error_report = Clock::time_point::min();
}

}  // namespace ddpffi
