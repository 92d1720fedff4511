#include "p2p/engine.h"
#include "p2p/failure_check.h"
#include "p2p/packets.h"

namespace ddpffi {

P2p::Unfinished P2pEngine::unfinished(bool with_c10d) {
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
  // A receive on Gloo is in none of the lists, and so is always counted.
  for_each_posted([&](const Posted& posted, int64_t /*peer*/) {
    if (posted.work && !counts(posted)) --transfers;
  });
  return {transfers > 0, has_unmatched_receives};
}

P2p::Backlog P2pEngine::backlog() {
  // A rank with no message of its own pending seldom reads the FIFO.
  progress_once();
  const Locked lock(*this);
  Backlog backlog{unfinished_};
  receives_.for_each([&](const Posted& receive) { backlog.unmatched += receive.work ? 1 : 0; });
  unexpected_.for_each([&](const auto& rts) {
    RtsHeader header;
    rts.second.copy(reinterpret_cast<char*>(&header), sizeof header);
    backlog.unmatched += header.is_refusal ? 0 : 1;
  });
  for_each_posted([&](const Posted& posted, int64_t /*peer*/) {
    if (!posted.work || !posted.work->timeout_start()) return;
    backlog.shortest_timeout = std::min(backlog.shortest_timeout, posted.request->timeout);
  });
  return backlog;
}

void P2pEngine::cancel_receives(bool with_c10d, const Error& error) {
  const Locked lock(*this);
  receives_.remove_if([&](Posted& receive) {
    if (!receive.work || (!with_c10d && receive.request->is_from_c10d)) return false;
    finish(std::move(receive), error);
    return true;
  });
}

bool P2pEngine::settled() {
  progress_in_background();
  const std::lock_guard lock(mutex_);
  return idle() && *unreleased_ == 0;
}

void P2pEngine::stop() {
  on_tick();
  if (fifo_ != nullptr) fifo_->event().notify();
  progress_thread_.stop();
  // Wait for any thread that is matching. Nothing is left to match, so no thread is added later.
  std::unique_lock<std::mutex>{mutex_}.unlock();
  for (auto& [stream, thread] : gloo_threads_) thread.stop();
}

void P2pEngine::progress(Work& work, bool may_block) {
  may_be_remote(*work.message()) ? progress_on_links(work, may_block) : progress_on_fifo(work);
}

void P2pEngine::progress_in_background() {
  schedule_progress(Executor::kImmediate);
  peer_table_.mesh().stop_polling();
}

void P2pEngine::on_tick() {
  // A refused receive does not count as unfinished, but its sender still needs an ack.
  if (idle()) return static_cast<void>(progress_once());
  if (const auto found = find_failure()) peer_table_.fail(*found);
  const auto failure = team_.health().failure();
  if (!failure) return;
  const Locked lock(*this);
  fail_all(*failure);
}

bool P2pEngine::advance() {
  bool moved = fifo_ != nullptr && fifo_->collect([&](int64_t peer, Topic topic, Bytes packet) {
    read_packet(peer, topic, {reinterpret_cast<const char*>(packet.data()), packet.size()});
  });
  if (send_queue_.holds_packets()) moved = send_queue_.flush() || moved;
  if (!outgoing_.empty()) moved = send_pieces() || moved;
  for (auto& [sender, queue] : pending_acks_) {
    for (; !queue.empty() && send_queue_.has_sent(sender, queue[0].packet_number);
         queue.pop_front()) {
      finish(std::move(queue[0].receive), queue[0].error, sender);
    }
  }
  has_output_.store(send_queue_.holds_packets() || !outgoing_.empty(), std::memory_order_relaxed);
  return moved;
}

void P2pEngine::finish(Posted&& posted, const std::optional<Error>& error, int64_t sender) {
  if (!posted.work) return;
  --unfinished_;
  posted.work->finish(error ? std::optional(error->during(posted.request->name())) : error,
                      error ? -1 : sender);
  eager_on_links_ -= posted.eager_size;
  const auto waiter = awaited_.find(posted.work.get());
  release(std::move(posted));
  // A thread that finds its work ended does not begin to poll.
  if (waiter != awaited_.end() && !waiter->second.is_polling) awaited_.erase(waiter);
}

void P2pEngine::release(Posted posted) {
  if (posted.tensor().owner && !awaited_.contains(posted.work.get())) {
    ended_.push_back(std::move(posted));
  }
}

void P2pEngine::fail_all(const Error& failure) {
  for_each_posted([&](Posted& posted, int64_t /*peer*/) {
    if (posted.on_gloo) posted.on_gloo->stop();
    finish(std::move(posted), failure);
  });
  sends_.clear();
  receives_.clear();
  outgoing_.clear();
  incoming_.clear();
  pending_acks_.clear();
}

void P2pEngine::for_each_posted(const std::function<void(Posted&, int64_t peer)>& visit) {
  for (auto& [send_id, send] : sends_) visit(send, send.request->root);
  receives_.for_each([&](Posted& receive) { visit(receive, receive.request->root); });
  for (auto* direction : {&outgoing_, &incoming_}) {
    for (auto& [peer, streams] : *direction) {
      for (Stream& stream : streams) visit(stream.posted, peer);
    }
  }
  for (auto& [sender, queue] : pending_acks_) {
    for (PendingAck& one : queue) visit(one.receive, sender);
  }
}

std::optional<Error> P2pEngine::find_failure() {
  FailureCheck check(team_);
  const Locked lock(*this);
  if (team_.health().failure()) return std::nullopt;
  advance();
  for_each_posted([&](Posted& posted, int64_t peer) {
    if (posted.on_gloo) return check.add_moving(*posted.request, peer, posted.moving_since);
    if (posted.work) check.add(*posted.request, *posted.work, peer, posted.progress_query);
  });
  return check.result();
}

}  // namespace ddpffi
