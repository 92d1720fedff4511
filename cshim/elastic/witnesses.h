// Asks the witnesses of a rank whether it has exited, and what its last vote was.
//
// A rank of this host has exited once its link has ended, since no network lies in between. For a
// rank of another host, only `ddpffi run` can tell. Each launcher serves a store with the key
// "ddpffi-run/exited/VOTER" for its own ranks, and for those that other launchers have told it of.
// Like all keys of launchers, it is read only from a server that has shown the key.
#pragma once

#include "base/future.h"
#include "control/peer_table.h"

namespace ddpffi {

class Witnesses {
 public:
  // `ranks` are ranks of `table` whose links have failed. Returns the last record of each that is
  // known to have exited. It never blocks, so ask again for the rest.
  std::map<int64_t, std::string> ask(const PeerTable& table, const Ranks& ranks);

 private:
  using Launcher = std::pair<std::string, int64_t>;
  // Each voter's lines of the vote log.
  using Lines = std::map<std::string, std::string>;
  struct Query {
    Future<Lines> answer;
    Clock::time_point started = Clock::now();
  };

  void ask_launcher(const Launcher& launcher, const std::set<std::string>& voters);

  std::map<Launcher, Query> queries_;
  Lines from_launchers_;
};

}  // namespace ddpffi
