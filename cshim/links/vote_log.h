// Where a rank records its votes on membership, so that a witness can report them after its death.
//
// There are two memory files, to which a rank appends lines. The ranks of a host share one. The
// other belongs to `ddpffi run`: see ddpffi/_launch/witness.py. DDPFFI_WITNESS holds that
// launcher's port and the file's path, and the process holds a shared lock on the file.
//
// A line is "VOTER LINEAGE HEX.", where a line with no HEX says that the voter will record here.
#pragma once

#include <optional>
#include <string>

#include "base/fd.h"

namespace ddpffi {

class VoteLog {
 public:
  // The name under which the rank with this secret records.
  static std::string voter_name(const std::string& secret);
  // The voter's last record for `lineage` in `lines`, which is empty if there is none. Returns
  // nothing unless the voter had undertaken to record there.
  static std::optional<std::string> last_record(std::string_view lines, const std::string& voter,
                                                uint64_t lineage);
  // An empty file for the ranks of a host, or no file if the system forbids it.
  static Fd make_host_file();

  explicit VoteLog(const std::string& secret);

  // The port on which the launcher reports exits, or 0.
  int64_t launcher_port() const { return launcher_file_ ? launcher_port_ : 0; }
  // Call this once, before any vote. `file` may be empty.
  void share_with_host(Fd file);
  std::string read_host_file() const;

  void record(uint64_t lineage, std::string_view bytes) const;

 private:
  Fd enrolled_in(Fd file) const;

  std::string voter_;
  int64_t launcher_port_ = 0;
  Fd launcher_file_;
  Fd host_file_;
};

}  // namespace ddpffi
