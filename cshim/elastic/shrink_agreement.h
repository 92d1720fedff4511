// The ranks that are left of a failed group agree on who they are, over direct links.
//
// Each tells all the others whom it leaves out, and adopts whom they do, so the lists only grow. A
// list holds once everyone who is not on it has sent it. Those must be most of the ranks that are
// not known to have exited, which two sides of a partition cannot both be.
#pragma once

#include <set>

#include "control/roster.h"

namespace ddpffi {

class Survivors {
 public:
  // `roster` must have failed. `patience` is how long a rank may stay silent.
  Survivors(Roster& roster, Millis patience);

  // Returns a roster on which all survivors are about to form a group; call again if that fails.
  // Returns null if some have gone on to the one in doubt. Throws if this rank cannot go on.
  std::shared_ptr<Roster> agree();
  // Forming failed here at its last step, which others may have passed. `successor` starts with
  // `members`, and must last until agree() returns.
  void doubt(Roster& successor, const Ranks& members);
  Ranks members() const;
  // Spares the others the wait for a rank that gives up.
  void withdraw();

 private:
  struct View {
    static View unpack(std::string_view bytes);
    std::string pack() const;
    bool proposes_same(const View& other) const { return round == other.round && out == other.out; }

    int64_t round = 0;
    std::set<int64_t> out;
    // Those of `out` that will never be in another group of this line.
    std::set<int64_t> exited;
    // Its sender has heard it from all.
    bool is_confirmed = false;
  };
  // From the least to the most certain.
  enum class Absence : uint8_t { kNone, kCutOff, kExited };

  Ranks note_absences(View& view);
  Absence absence_from(Roster& roster, int64_t peer);
  void hear(View& view);
  [[noreturn]] void accept_exclusion(const Ranks& excluded);
  bool has_anyone_gone_ahead() const;
  bool leave_out(View& view, const Ranks& ranks) const;
  Error minority_error(const View& view, const Ranks& silent) const;
  Ranks awaited() const;
  void propose(const View& view);
  void tell_excluded(const View& view);
  void announce();

  Roster& roster_;
  const Millis patience_;
  // Those for whom the failed call has waited out its timeout already.
  Ranks overdue_;
  View mine_;
  std::map<int64_t, View> heard_;
  std::shared_ptr<Roster> proposed_;
  Roster* in_doubt_ = nullptr;
  std::map<int64_t, int64_t> rank_in_doubt_;
  std::map<std::string, Fd> probes_;
};

}  // namespace ddpffi
