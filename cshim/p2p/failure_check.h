// Decides whether a pending send or receive has timed out, or can never end since a rank has gone.
#pragma once

#include <set>

#include "collective/request.h"
#include "work/work.h"

namespace ddpffi {

// One pass over all pending messages. Construct it before reading the packets that have arrived, so
// that whatever a peer sent before it went has been read by the time of add().
class FailureCheck {
 public:
  explicit FailureCheck(const Team& team) : team_(team) {}

  // `query` is 0 at first, and must be kept with the message from one pass to the next.
  void add(const Request& request, const Work& work, int64_t peer, int64_t& query);
  // For a send that Gloo is moving. `since` is empty at first, and must be kept likewise.
  void add_moving(const Request& request, int64_t peer, std::optional<RunningTime>& since);
  // The error with which the group must fail, if any.
  std::optional<Error> result() const;

 private:
  bool can_never_end(int64_t peer, int64_t& query);
  void add_deadline(const Request& request, int64_t peer, RunningTime deadline);

  const Team& team_;
  const GonePeers gone_ = team_.health().gone();
  const RunningTime now_ = running_time();
  // The progress queries of this pass, by peer.
  std::map<int64_t, int64_t> queries_;
  bool any_can_never_end_ = false;
  const Request* first_due_ = nullptr;
  RunningTime first_deadline_ = RunningTime::max();
  // The peers of all messages that time out about now. The error names them all, since the first of
  // them may itself be waiting for another.
  std::set<int64_t> late_;
};

}  // namespace ddpffi
