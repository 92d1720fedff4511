// The p2p engine's work on the shm FIFO: the pieces of large messages, and polling.
#include "p2p/engine.h"
#include "transport/shm/copier.h"

namespace ddpffi {
namespace {

// This makes the data of a piece start at a cache line.
constexpr size_t kPiecePadding = kAlignment - Fifo::kHeaderSize;
// Small enough that the receiver copies one piece while the sender writes the next.
constexpr size_t kPieceSize = 16 << 10;
// About as much as the sender can write before the CTS arrives.
constexpr size_t kMaxEarlySize = 64 << 10;

}  // namespace

void P2pEngine::progress_on_fifo(Work& work) {
  ++waiters_;
  // Leave a long message to the progress thread, so that this thread can be interrupted.
  Deadline deadline(kPollInterval / 10);
  for (int rounds = 1; !work.has_ended() && (rounds % 16 != 0 || !deadline.expired()); ++rounds) {
    if (!FutexEvent::spin_wait(fifo_->oversubscription(),
                               [&] { return work.has_ended() || progress_once(); }))
      break;
  }
  --waiters_;
  schedule_progress(work.has_ended() ? Executor::kDelayed : Executor::kImmediate);
}

void P2pEngine::take_piece(int64_t sender, std::string_view piece) {
  std::list<Stream>& streams = incoming_[sender];
  // After a failure, the memory is the caller's again.
  if (streams.empty() || team_.health().failure()) return;
  Stream& stream = streams.front();
  piece.remove_prefix(kPiecePadding);
  const Bytes whole = stream.dense.bytes();
  // The packet lies in the FIFO, and may be overwritten by this rank until this returns.
  auto* slot = reinterpret_cast<std::byte*>(const_cast<char*>(piece.data()));
  Copier(2 * whole.size()).swap(whole.subspan(stream.moved, piece.size()), slot);
  stream.moved += piece.size();
  if (stream.moved < whole.size()) return;
  stream.dense.write_back();
  acknowledge(sender, stream.send_id, std::move(stream.posted));
  streams.pop_front();
}

size_t P2pEngine::send_piece(int64_t peer, Topic topic, Bytes rest) {
  const Bytes piece = slice(rest, 0, kPieceSize);
  std::byte* slot = piece.empty() ? nullptr : fifo_->reserve(peer, kPiecePadding + piece.size());
  if (slot == nullptr) return 0;
  stage_one_way(slot + kPiecePadding, piece);
  fifo_->post(peer, topic, kPiecePadding + piece.size());
  return piece.size();
}

void P2pEngine::send_early_pieces(int64_t peer, Posted& send) {
  const Tensor& tensor = send.tensor();
  if (send_queue_.holds_packets() || !is_dense(tensor)) return;
  const Bytes early(tensor.data, std::min(tensor.size_in_bytes(), kMaxEarlySize));
  const size_t half = align_up(tensor.size_in_bytes() / 2);
  while (const size_t sent =
             send_piece(peer, Topic::kEarlyPiece, slice(early, send.early_size, half))) {
    send.early_size += sent;
  }
}

bool P2pEngine::send_pieces() {
  // Send only a few pieces at a time, so that other threads get the lock.
  constexpr int kMaxPieces = 16;
  int sent = 0;
  for (auto& [peer, streams] : outgoing_) {
    for (const int limit = sent + kMaxPieces; !streams.empty() && sent < limit; ++sent) {
      Stream& stream = streams.front();
      const size_t size =
          send_piece(peer, Topic::kPiece, stream.dense.bytes().subspan(stream.moved));
      if (size == 0) break;
      stream.moved += size;
      if (stream.moved < stream.dense.bytes().size()) continue;
      sends_.emplace(stream.send_id, std::move(stream.posted));
      streams.pop_front();
    }
  }
  std::erase_if(outgoing_, [](const auto& entry) { return entry.second.empty(); });
  return sent > 0;
}

bool P2pEngine::progress_once() {
  if (fifo_ == nullptr || !(has_output_ || fifo_->has_packets())) return false;
  try {
    const Locked lock(*this);
    return !team_.health().failure() && advance();
  } catch (...) {
    peer_table_.fail(current_error());
    return false;
  }
}

void P2pEngine::schedule_progress(Executor::Schedule schedule) {
  if (fifo_ == nullptr || idle()) return;
  try {
    if (!progress_is_scheduled_.exchange(true)) {
      progress_thread_.add([this] { progress_until_idle(); }, schedule);
    } else if (schedule != Executor::kDelayed) {
      progress_thread_.wake();
    }
  } catch (...) {
    peer_table_.fail(current_error());
  }
}

void P2pEngine::progress_until_idle() {
  const auto is_needed = [&] { return !idle() && waiters_ == 0 && !team_.health().failure(); };
  const auto should_wake = [&] { return !is_needed() || progress_once(); };
  do {
    while (is_needed()) {
      // The program's threads may need the core, so spin only for as long as a wake-up would
      // take.
      if (!FutexEvent::spin_wait(Oversubscription::kQuota, should_wake))
        fifo_->event().sleep_unless(should_wake, kPollInterval);
    }
    progress_is_scheduled_ = false;
  } while (is_needed() && !progress_is_scheduled_.exchange(true));
}

}  // namespace ddpffi
