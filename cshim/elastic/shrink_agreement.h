// The ranks that are left of a failed group agree on who they are, over direct links.
//
// Each rank tells all others whom it leaves out, and adopts their lists, so the lists only grow. A
// list is agreed once every rank that is not on it has sent it. Those ranks must be a majority of
// the ranks not known to have exited, so two sides of a partition cannot both agree on a list.
#pragma once

#include <set>

#include "control/rank_set.h"

namespace ddpffi {

class ShrinkAgreement {
 public:
  // The group of `peer_table` must have failed. `timeout` is how long a rank may stay silent.
  ShrinkAgreement(PeerTable& peer_table, Millis timeout);

  // Returns a peer table on which all survivors are about to form a group; call again if that
  // fails. Returns null if some have gone on to the successor given to doubt(). Throws if this rank
  // cannot go on.
  std::shared_ptr<PeerTable> agree();
  // Call this if forming `successor` failed here at its last step, which other ranks may have
  // passed. Its first ranks are `members`, and it must last until agree() returns.
  void doubt(PeerTable& successor, const Ranks& members);
  Ranks members() const;
  // Tells the others that this rank gives up, so that they do not wait for it.
  void withdraw();

 private:
  struct View {
    auto fields() { return std::tie(round, out, exited, is_confirmed); }
    bool proposes_same(const View& other) const { return round == other.round && out == other.out; }

    int64_t round = 0;
    std::set<int64_t> out;
    // Those of `out` that will never be in any successor.
    std::set<int64_t> exited;
    // Whether the sender has received this same proposal from all its members.
    bool is_confirmed = false;
  };
  // From the least to the most certain.
  enum class Absence : uint8_t { kNone, kCutOff, kExited };

  Ranks note_absences(View& view);
  Absence absence_from(PeerTable& peer_table, int64_t peer);
  void receive_votes(View& view);
  [[noreturn]] void accept_exclusion(const Ranks& excluded);
  bool has_anyone_gone_ahead() const;
  bool leave_out(View& view, const Ranks& ranks) const;
  Error minority_error(const View& view, const Ranks& silent) const;
  Ranks awaited() const;
  void propose(const View& view);
  void tell_excluded(const View& view);
  void announce();

  PeerTable& peer_table_;
  const Millis timeout_;
  // The ranks on which the failed call timed out. They do not get a second full timeout.
  Ranks overdue_;
  View mine_;
  std::map<int64_t, View> heard_;
  std::shared_ptr<PeerTable> proposed_;
  PeerTable* in_doubt_ = nullptr;
  std::map<int64_t, int64_t> rank_in_doubt_;
  std::map<std::string, Fd> probes_;
};

}  // namespace ddpffi
