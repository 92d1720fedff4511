#include "p2p/gloo_stream.h"

namespace ddpffi {

bool GlooStream::post_if_quick() {
  // Posting a send may write all of it to a fast socket.
  constexpr size_t kMaxQuickSend = 4 << 20;
  const Tensor& tensor = *request_->any_tensor();
  const GlooPeer route = transport_.gloo_to(peer_, nullptr);
  if (route.gloo == nullptr || !is_dense(tensor) ||
      (is_send() && tensor.size_in_bytes() > kMaxQuickSend)) {
    return false;
  }
  route_ = route;
  dense_.emplace(tensor, Dense::kValues);
  transfer_ =
      route.gloo->try_post(is_send(), route.peer, Gloo::kMessages, send_id_, dense_->bytes());
  return transfer_ != nullptr;
}

void GlooStream::post() {
  if (transfer_) return;
  WaitContext waiter = make_waiter();
  const GlooPeer route = transport_.gloo_to(peer_, &waiter);
  const std::lock_guard lock(mutex_);
  // After a failure, the memory is the caller's again.
  transport_.team().health().throw_if_failed();
  route_ = route;
  dense_.emplace(*request_->any_tensor(), is_send() ? Dense::kValues : Dense::kAnything);
  transfer_ = route.gloo->post(is_send(), route.peer, Gloo::kMessages, send_id_, dense_->bytes());
}

bool GlooStream::wait_briefly() {
  const std::lock_guard lock(mutex_);
  return has_ended_ = has_ended_ || route_.gloo->wait_briefly(*transfer_);
}

void GlooStream::end_send() {
  const std::lock_guard lock(mutex_);
  // A connection that has been closed since makes no difference.
  catch_error([&] {
    while (transfer_ && !has_ended_) has_ended_ = transfer_->wait(Millis(1000));
  });
}

void GlooStream::receive() {
  post();
  WaitContext waiter = make_waiter();
  route_.gloo->wait(*transfer_, waiter, WaitContext::kData, {route_.peer});
  if (dense_) dense_->write_back();
}

void GlooStream::stop() {
  const std::lock_guard lock(mutex_);
  if (route_.gloo != nullptr) route_.gloo->disconnect();
}

}  // namespace ddpffi
