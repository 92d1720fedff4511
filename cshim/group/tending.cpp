// Who moves messages along, and what ends those that cannot succeed.
#include <set>

#include "control/inquiry.h"
#include "group/post_office.h"

namespace ddpffi {

bool PostOffice::tend() {
  if (postbox_ == nullptr || !(has_output_ || postbox_->has_letters())) return false;
  try {
    const Locked lock(*this);
    return !team_.health().failure() && advance();
  } catch (...) {
    roster_.fail(current_error());
    return false;
  }
}

void PostOffice::lend_a_hand(Work& work, bool /*may_block*/) {
  if (postbox_ == nullptr) return;
  ++waiters_;
  // A long message goes on in the background, so that this thread can be interrupted.
  Deadline deadline(kPollInterval / 10);
  for (int rounds = 1; !work.has_ended() && (rounds % 16 != 0 || !deadline.expired()); ++rounds) {
    if (!Bell::linger(postbox_->crowding(), [&] { return work.has_ended() || tend(); })) break;
  }
  --waiters_;
  arrange_tending(work.has_ended() ? Backlog::kSoon : Backlog::kAtOnce);
}

void PostOffice::hurry() { arrange_tending(Backlog::kAtOnce); }

void PostOffice::arrange_tending(Backlog::Pace pace) {
  if (postbox_ == nullptr || idle()) return;
  try {
    if (!tending_is_arranged_.exchange(true)) {
      tender_.add([this] { tend_until_idle(); }, pace);
    } else if (pace != Backlog::kSoon) {
      tender_.hurry();
    }
  } catch (...) {
    roster_.fail(current_error());
  }
}

void PostOffice::tend_until_idle() {
  const auto is_needed = [&] { return !idle() && waiters_ == 0 && !team_.health().failure(); };
  const auto has_news = [&] { return !is_needed() || tend(); };
  do {
    while (is_needed()) {
      // The ranks' own threads may want the core, so this lingers only as long as waking takes.
      if (!Bell::linger(Crowding::kQuota, has_news))
        postbox_->bell().sleep_unless(has_news, kPollInterval);
    }
    tending_is_arranged_ = false;
  } while (is_needed() && !tending_is_arranged_.exchange(true));
}

Clock::time_point PostOffice::Posted::deadline() const {
  const auto start = work->timeout_start();
  return start ? *start + request->timeout : Clock::time_point::max();
}

Mailbox::Unfinished PostOffice::unfinished(bool with_c10d) {
  if (idle()) return {};
  const Locked lock(*this);
  int64_t transfers = unfinished_;
  bool has_unmatched_receives = false;
  const auto counts = [&](const Posted& posted) {
    return with_c10d || !posted.request->is_from_c10d;
  };
  receives_.for_each([&](const Posted& receive) {
    if (!receive.work || !counts(receive)) return;
    has_unmatched_receives = true;
    --transfers;
  });
  // What is moving between hosts is in no list, and so always counts.
  for_each_posted([&](const Posted& posted, int64_t /*peer*/) {
    if (posted.work && !counts(posted)) --transfers;
  });
  return {transfers > 0, has_unmatched_receives};
}

void PostOffice::cancel_receives(bool with_c10d, const Error& error) {
  const Locked lock(*this);
  receives_.remove_if([&](Posted& receive) {
    if (!receive.work || (!with_c10d && receive.request->is_from_c10d)) return false;
    finish(std::move(receive), error);
    return true;
  });
}

void PostOffice::stop() {
  on_tick();
  if (postbox_ != nullptr) postbox_->bell().ring();
  tender_.stop();
  // Nothing adds a mover after this, as nothing is left to match.
  std::unique_lock<std::mutex>{mutex_}.unlock();
  for (auto& [stream, mover] : movers_) mover.stop();
}

void PostOffice::on_tick() {
  // A refused receive is no work, but its sender waits for an answer.
  if (idle()) return static_cast<void>(tend());
  if (const auto trouble = find_trouble()) roster_.fail(*trouble);
  const auto failure = team_.health().failure();
  if (!failure) return;
  const Locked lock(*this);
  for_each_posted([&](Posted& posted, int64_t /*peer*/) { finish(std::move(posted), failure); });
  sends_.clear();
  receives_.clear();
  outgoing_.clear();
  incoming_.clear();
  unconfirmed_.clear();
}

void PostOffice::for_each_posted(const std::function<void(Posted&, int64_t)>& visit) {
  for (auto& [number, send] : sends_) visit(send, send.request->root);
  receives_.for_each([&](Posted& receive) { visit(receive, receive.request->root); });
  for (auto* way : {&outgoing_, &incoming_}) {
    for (auto& [peer, streams] : *way) {
      for (Stream& stream : streams) visit(stream.posted, peer);
    }
  }
  for (auto& [sender, queue] : unconfirmed_) {
    for (Unconfirmed& one : queue) visit(one.receive, sender);
  }
}

// A loss dooms every message, but for one whose counterpart was on its way already.
bool PostOffice::is_doomed(Posted& posted, int64_t peer, const GonePeers& gone,
                           std::map<int64_t, int64_t>& asked) {
  if (peer == DDP_ANY_SOURCE) return gone.any_lost() || std::ssize(gone) == team_.size() - 1;
  if (gone.contains(peer) || !gone.any_lost()) return gone.contains(peer);
  if (posted.question == 0) {
    if (!asked.contains(peer)) asked[peer] = roster_.ask(peer);
    posted.question = asked[peer];
  }
  return roster_.answer_of(peer, posted.question).has_value();
}

std::optional<Error> PostOffice::find_trouble() {
  // In this order: whatever a peer sent before it went must count as sent.
  const GonePeers gone = team_.health().gone();
  const Clock::time_point now = Clock::now();
  const Locked lock(*this);
  if (team_.health().failure()) return std::nullopt;
  advance();
  std::map<int64_t, int64_t> asked;
  bool any_doomed = false;
  const Posted* first_due = nullptr;
  // Of all that run out about now, since the first of them may itself be waiting for another.
  std::set<int64_t> late;
  for_each_posted([&](Posted& posted, int64_t peer) {
    if (!posted.work) return;
    any_doomed = any_doomed || (!gone.empty() && is_doomed(posted, peer, gone, asked));
    if (posted.deadline() > now + kPollInterval) return;
    if (first_due == nullptr || posted.deadline() < first_due->deadline()) first_due = &posted;
    late.insert(peer);
  });
  const bool has_run_out = first_due != nullptr && first_due->deadline() <= now;
  if (any_doomed || (has_run_out && gone.any_lost())) return gone.blame();
  if (!has_run_out) return std::nullopt;
  const Request& request = *first_due->request;
  const Ranks peers =
      late.contains(DDP_ANY_SOURCE) ? team_.others() : Ranks(late.begin(), late.end());
  return timeout_error(concat(request.name(), " with tag ", request.tag), request.timeout, peers,
                       roster_.inquiry().explain_message(peers));
}

}  // namespace ddpffi
