// Moves a job's state from one rank to another, tensor by tensor.
#pragma once

#include <deque>

#include "base/wire.h"
#include "elastic/state.h"
#include "group/group.h"

namespace ddpffi {

// One rank's end of a transfer. It waits as long as the peer's process answers, up to `limit` in
// all. An error, or destroying it before it has ended, fails the group.
class Transfer final : public StateSource {
 public:
  // The peer must answer within `timeout`.
  Transfer(Group& group, int64_t peer, Millis timeout, Millis limit);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() override;

  // The sender calls this. It returns once the receiver has confirmed.
  void send(const std::string& header, const JobState& state);

  // The receiver calls these in order, with read() for each entry.
  std::string receive_header();
  void read(size_t /*index*/, const Tensor& target) override { start(Op::kRecv, target); }
  void finish() override { wait_until_below(1, 0); }
  void confirm();

 private:
  struct Pending {
    std::shared_ptr<Work> work;
    size_t bytes;
  };

  void start(Op op, const Tensor& tensor);
  void wait_until_below(size_t count, size_t bytes);
  void wait_for(Work& work);

  Group& group_;
  const int64_t peer_;
  const Millis timeout_;
  Deadline limit_;
  // What pending messages borrow.
  int64_t header_size_ = 0;
  std::string header_;
  std::deque<Pending> pending_;
  size_t pending_bytes_ = 0;
};

}  // namespace ddpffi
