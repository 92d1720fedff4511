#include "p2p/failure_check.h"

namespace ddpffi {

// Once any rank is lost, only a message whose counterpart was already posted may still end. The
// peer's reply to a progress query arrives after all that it had sent, and so shows there was none.
bool FailureCheck::can_never_end(int64_t peer, int64_t& query) {
  if (peer == DDP_ANY_SOURCE) return gone_.any_lost() || std::ssize(gone_) == team_.size() - 1;
  if (gone_.contains(peer) || !gone_.any_lost()) return gone_.contains(peer);
  if (query == 0) {
    if (!queries_.contains(peer)) queries_[peer] = team_.peer_table().ask(peer);
    query = queries_[peer];
  }
  return team_.peer_table().answer_of(peer, query).has_value();
}

void FailureCheck::add(const Request& request, const Work& work, int64_t peer, int64_t& query) {
  any_can_never_end_ = any_can_never_end_ || (!gone_.empty() && can_never_end(peer, query));
  if (const auto start = work.timeout_start())
    add_deadline(request, peer, *start + request.timeout);
}

// The receiver is given time to fail first, since it can tell a stalled connection from a late
// peer.
void FailureCheck::add_moving(const Request& request, int64_t peer,
                              std::optional<RunningTime>& since) {
  any_can_never_end_ = any_can_never_end_ || gone_.contains(peer);
  since = since.value_or(now_);
  add_deadline(request, peer, *since + request.timeout + 3 * kPollInterval);
}

void FailureCheck::add_deadline(const Request& request, int64_t peer, RunningTime deadline) {
  if (deadline > now_ + kPollInterval) return;
  late_.insert(peer);
  if (deadline >= first_deadline_) return;
  first_deadline_ = deadline;
  first_due_ = &request;
}

std::optional<Error> FailureCheck::result() const {
  const bool has_timed_out = first_deadline_ <= now_;
  if (any_can_never_end_ || (has_timed_out && gone_.any_lost())) return gone_.blame();
  if (!has_timed_out) return std::nullopt;
  const Ranks peers =
      late_.contains(DDP_ANY_SOURCE) ? team_.others() : Ranks(late_.begin(), late_.end());
  return timeout_error(concat(first_due_->name(), " with tag ", first_due_->tag),
                       first_due_->timeout, peers,
                       team_.peer_table().explain_timeout(WaitKind::kMessage, peers));
}

}  // namespace ddpffi
