#include "elastic/transfer.h"

#include "group/small_calls.h"

namespace ddpffi {
namespace {

constexpr const char* kTransferLabel = "the transfer of the job's state";
// Sends of byte strings take their private tags from the other end of the negative numbers.
constexpr int64_t kTransferTag = -1;

}  // namespace

Transfer::Transfer(Group& group, int64_t peer, Millis timeout, Millis limit)
    : group_(group), peer_(peer), timeout_(timeout), limit_(limit) {
  limit_.expired();  // Starts its clock.
  group.team().peer_table().reach(peer);
}

Transfer::~Transfer() {
  if (pending_.empty()) return;
  group_.abort();
  for (const Pending& pending : pending_) pending.work->wait_until_ended();
}

void Transfer::send(const std::string& header, const JobState& state) {
  header_ = header;
  header_size_ = std::ssize(header_);
  start(Op::kSend, as_bytes(std::span(&header_size_, 1)));
  start(Op::kSend, as_bytes(std::span(header_)));
  for (const JobState::Entry& entry : state.entries()) start(Op::kSend, entry.tensor);
  finish();
  start(Op::kRecv, as_bytes(std::span(&header_size_, 1)));
  finish();
}

std::string Transfer::receive_header() {
  start(Op::kRecv, as_bytes(std::span(&header_size_, 1)));
  finish();
  header_.resize(header_size_);
  start(Op::kRecv, as_bytes(std::span(header_)));
  finish();
  return header_;
}

void Transfer::confirm() {
  start(Op::kSend, as_bytes(std::span(&header_size_, 1)));
  finish();
}

void Transfer::start(Op op, const Tensor& tensor) {
  // Several messages at once hide the network's delay. Each may need a dense copy of its tensor.
  constexpr size_t kMaxPending = 64;
  constexpr size_t kMaxPendingBytes = 4 << 20;
  wait_until_below(kMaxPending, kMaxPendingBytes);
  Request request(op);
  request.label = kTransferLabel;
  request.root = peer_;
  request.tag = kTransferTag;
  request.has_private_tag = true;
  request.timeout = limit_.timeout() + timeout_;
  (op == Op::kSend ? request.inputs : request.outputs).push_back(tensor);
  pending_.push_back({group_.start(std::move(request)), tensor.size_in_bytes()});
  pending_bytes_ += tensor.size_in_bytes();
}

void Transfer::wait_until_below(size_t count, size_t bytes) {
  while (pending_.size() >= count || pending_bytes_ > bytes) {
    try {
      wait_for(*pending_.front().work);
    } catch (...) {
      throw group_.fail(current_error());
    }
    pending_bytes_ -= pending_.front().bytes;
    pending_.pop_front();
  }
}

void Transfer::wait_for(Work& work) {
  PeerTable& table = group_.team().peer_table();
  Deadline half_timeout(timeout_ / 2);
  for (int64_t query = 0; !limit_.expired();) {
    if (work.wait_for(kPollInterval)) return;
    if (!half_timeout.expired()) continue;
    if (query != 0 && !table.answer_of(peer_, query)) {
      throw timeout_error(kTransferLabel, timeout_, {peer_});
    }
    query = table.ask(peer_);
    half_timeout = Deadline(timeout_ / 2);
  }
  throw timeout_error(kTransferLabel, limit_.timeout(), {peer_});
}

}  // namespace ddpffi
