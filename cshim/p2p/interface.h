// Matches sends with receives.
#pragma once

#include "collective/request.h"
#include "group/work.h"

namespace ddpffi {

class Mailbox : public Work::Doer {
 public:
  virtual ~Mailbox() = default;

  // Starts a valid send or receive of a CPU tensor, and sees to it that `work` is finished. If it
  // `is_awaited`, this thread waits for the work next.
  virtual void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
                    bool is_awaited) = 0;
  // Takes the place of a send or receive, so that its counterpart fails with `message`.
  virtual void refuse(Op /*op*/, int64_t /*peer*/, int64_t /*tag*/,
                      const std::string& /*message*/) {}
  struct Unfinished {
    // Sends, and receives whose message is on its way.
    bool has_transfers = false;
    bool has_unmatched_receives = false;
  };
  // These two leave out stock torch.distributed's messages unless `with_c10d`.
  virtual Unfinished unfinished(bool with_c10d) = 0;
  // Ends the receives that no message has come for with `error`, if that is possible.
  virtual void cancel_receives(bool /*with_c10d*/, const Error& /*error*/) {}
  // Fails the sends that have come and have no receive with `message`, if that is possible.
  virtual void refuse_unreceived(const std::string& /*message*/) {}
  virtual bool idle() = 0;
  // Idle, and no thread of ours has still to run a callback or let a tensor go.
  virtual bool settled() { return idle(); }
  // After the group has failed or left: finishes what is pending.
  virtual void stop() = 0;

  void lend_a_hand(Work& /*work*/, bool /*may_block*/) override {}
  void hurry() override {}
  // As in Roster::Listener.
  virtual bool on_message(int64_t /*peer*/, const Message& /*message*/) { return false; }
  virtual void on_tick() {}
  // On the thread that saw the group fail.
  virtual void on_failure() {}
};

// For ranks that are all ddpffi's. `notifier` lets tensors go for threads that must not.
std::unique_ptr<Mailbox> make_mailbox(Transport& transport, std::shared_ptr<SerialQueue> notifier);

}  // namespace ddpffi
