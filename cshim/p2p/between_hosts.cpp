// The p2p engine's work between hosts: large messages on Gloo, and polling the links.
#include "p2p/engine.h"

namespace ddpffi {

void P2pEngine::start_on_gloo(int64_t peer, int64_t send_id, Posted posted) {
  posted.on_gloo = std::make_shared<GlooStream>(transport_, posted.request, peer, send_id);
  const bool is_posted = posted.on_gloo->post_if_quick();
  const auto waiter = awaited_.find(posted.work.get());
  const bool is_send = posted.request->op == Op::kSend;
  if (is_posted && waiter != awaited_.end() && waiter->second.takes_stream) {
    waiter->second.streaming = posted;
    waiter->second.has_stream = true;
  } else if (!is_posted || !is_send) {
    leave_to_background(posted);
  }
  if (is_send) sends_.emplace(send_id, std::move(posted));
}

void P2pEngine::leave_to_background(const Posted& posted) {
  const bool is_send = posted.request->op == Op::kSend;
  auto job = [this, is_send, posted = posted]() mutable {
    auto error = catch_error([&] { is_send ? posted.on_gloo->post() : posted.on_gloo->receive(); });
    if (error) error = peer_table_.fail(*error);
    const Locked lock(*this);
    is_send ? release(std::move(posted)) : end_receive(std::move(posted), error);
  };
  const auto error = catch_error([&] {
    team_.health().throw_if_failed();
    const std::pair key(posted.on_gloo->peer(), posted.request->op);
    gloo_threads_.try_emplace(key, "ddpffi-p2p").first->second.add(std::move(job));
  });
  if (!error) return;
  const Error failure = peer_table_.fail(*error);
  posted.on_gloo->stop();
  if (!is_send) finish(Posted(posted), failure);
}

void P2pEngine::end_receive(Posted receive, const std::optional<Error>& error) {
  if (error) return finish(std::move(receive), error);
  const std::shared_ptr<GlooStream> stream = std::move(receive.on_gloo);
  acknowledge(stream->peer(), stream->send_id(), std::move(receive));
  // No tick would end a receive that began to wait for its ack after the group had failed.
  if (team_.health().failure()) fail_all(*team_.health().failure());
}

bool P2pEngine::may_be_remote(const Request& request) const {
  if (request.root != DDP_ANY_SOURCE) return !send_queue_.is_local(request.root);
  return fifo_ == nullptr || team_.hosts().size() > 1;
}

void P2pEngine::progress_on_links(Work& work, bool may_block) {
  std::unique_lock lock(mutex_);
  Waiter& waiter = awaited_[&work];
  // A second thread that waits for the same work only sleeps.
  if (std::exchange(waiter.is_polling, true)) return;
  waiter.takes_stream = may_block;
  lock.unlock();
  const auto has_news = [&] { return progress_once(), work.has_ended() || waiter.has_stream; };
  while (peer_table_.poll_until(has_news) && waiter.has_stream.exchange(false)) {
    if (!wait_for_stream(std::exchange(waiter.streaming, {}))) break;
  }
  if (work.message()->root == DDP_ANY_SOURCE) schedule_progress(Executor::kImmediate);
  const Locked again(*this);
  const auto entry = awaited_.extract(&work);
  if (waiter.has_stream && waiter.streaming.request->op == Op::kRecv) {
    leave_to_background(waiter.streaming);
  }
}

bool P2pEngine::wait_for_stream(Posted posted) {
  bool has_ended = false;
  const auto error = catch_error([&] { has_ended = posted.on_gloo->wait_briefly(); });
  if (posted.request->op == Op::kSend) return has_ended;
  const Locked lock(*this);
  has_ended || error ? end_receive(std::move(posted), error) : leave_to_background(posted);
  return has_ended;
}

}  // namespace ddpffi
