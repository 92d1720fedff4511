#include "links/vote_log.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "base/hash.h"
#include "base/variables.h"
#include "store/backend.h"

namespace ddpffi {
namespace {

// The first newline and the full stop keep a line that a kill has cut short from being read.
bool append_line(const Fd& file, const std::string& voter, uint64_t lineage,
                 std::string_view bytes) {
  std::string line = '\n' + voter + ' ' + std::to_string(lineage) + ' ';
  for (const unsigned char byte : bytes) {
    line += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  line += ".\n";
  return write(file.get(), line.data(), line.size()) == std::ssize(line);
}

}  // namespace

std::string VoteLog::voter_name(const std::string& secret) {
  return std::to_string(Hash().add(secret).value());
}

std::optional<std::string> VoteLog::last_record(std::string_view lines, const std::string& voter,
                                                uint64_t lineage) {
  if (lines.find('\n' + voter + " 0 .\n") == std::string_view::npos) return std::nullopt;
  const std::string start = '\n' + voter + ' ' + std::to_string(lineage) + ' ';
  std::string_view last;
  for (size_t at = lines.find(start); at != std::string_view::npos; at = lines.find(start, at)) {
    at += start.size();
    const std::string_view rest = lines.substr(at, lines.find('\n', at) - at);
    if (rest.ends_with('.')) last = rest;
  }
  std::string bytes(last.size() / 2, '\0');
  for (size_t index = 0; index < bytes.size(); ++index) {
    const char* digits = &last[2 * index];
    std::from_chars(digits, digits + 2, reinterpret_cast<unsigned char&>(bytes[index]), 16);
  }
  return bytes;
}

Fd VoteLog::make_host_file() {
  const int created = memfd_create("ddpffi-votes", MFD_CLOEXEC);
  if (created < 0) return {};
  Fd file(created, "make a file for votes");
  return fcntl(created, F_SETFL, O_APPEND) == 0 ? std::move(file) : Fd();
}

VoteLog::VoteLog(const std::string& secret) : voter_(voter_name(secret)) {
  const std::string setting = variable("DDPFFI_WITNESS").value_or("");
  const size_t space = setting.find(' ');
  if (space == std::string::npos) return;
  launcher_port_ = parse_integer(setting.substr(0, space)).value_or(0);
  const int opened =
      open(&setting[space + 1], O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (opened < 0) return;
  Fd file(opened, "open the launcher's file for votes");
  // In another PID namespace the path may name an unrelated file. The launcher's has this seal.
  if (fcntl(opened, F_GET_SEALS) == F_SEAL_SHRINK && flock(opened, LOCK_SH | LOCK_NB) == 0) {
    launcher_file_ = enrolled_in(std::move(file));
  }
}

Fd VoteLog::enrolled_in(Fd file) const {
  return file && append_line(file, voter_, 0, "") ? std::move(file) : Fd();
}

void VoteLog::share_with_host(Fd file) { host_file_ = enrolled_in(std::move(file)); }

std::string VoteLog::read_host_file() const {
  if (!host_file_) return {};
  std::string lines(lseek(host_file_.get(), 0, SEEK_END), '\0');
  if (pread(host_file_.get(), lines.data(), lines.size(), 0) != std::ssize(lines)) {
    fail_errno("read this host's votes");
  }
  return lines;
}

void VoteLog::record(uint64_t lineage, std::string_view bytes) const {
  for (const Fd* file : {&host_file_, &launcher_file_}) {
    if (*file && !append_line(*file, voter_, lineage, bytes)) fail_errno("record a vote");
  }
}

}  // namespace ddpffi
