// A group's sends and receives: among ddpffi's ranks, or with stock torch.distributed ranks.
#pragma once

#include "collective/request.h"
#include "work/work.h"

namespace ddpffi {

class P2p : public Work::ProgressSource {
 public:
  virtual ~P2p() = default;

  // Starts a valid send or receive of a CPU tensor, and later finishes `work`. `is_awaited` says
  // that the calling thread waits for the work next.
  virtual void post(std::shared_ptr<const Request> request, std::shared_ptr<Work> work,
                    bool is_awaited) = 0;
  // Stands in for a send or receive that was refused, so that its counterpart fails with `message`.
  virtual void refuse(Op /*op*/, int64_t /*peer*/, int64_t /*tag*/,
                      const std::string& /*message*/) {}
  struct Unfinished {
    // Sends, and receives whose message is on its way.
    bool has_transfers = false;
    bool has_unmatched_receives = false;
  };
  // This and cancel_receives ignore calls made through torch.distributed, unless `with_c10d`.
  virtual Unfinished unfinished(bool with_c10d) = 0;
  // No message of a group is moving if the sums of the two counts over its ranks are equal.
  struct Backlog {
    // This rank's sends and receives.
    int64_t unfinished = 0;
    // This rank's receives that no send has come for, and the peers' sends that it has not
    // received.
    int64_t unmatched = 0;
    Millis shortest_timeout = kForever;
  };
  virtual Backlog backlog() {
    const Unfinished left = unfinished(true);
    return {left.has_transfers || left.has_unmatched_receives ? 1 : 0};
  }
  // Ends the unmatched receives with `error`, if the implementation can.
  virtual void cancel_receives(bool /*with_c10d*/, const Error& /*error*/) {}
  // Fails the peers' sends that no receive has matched with `message`, if the implementation can.
  virtual void refuse_unreceived(const std::string& /*message*/) {}
  // Whether every message has ended, and no thread of the library has yet to release its tensor.
  virtual bool settled() = 0;
  // Call it once the group has failed or this rank has left it. It finishes all pending work.
  virtual void stop() = 0;

  void progress(Work& /*work*/, bool /*may_block*/) override {}
  void progress_in_background() override {}
  // As in PeerTable::Listener.
  virtual bool on_message(int64_t /*peer*/, const Message& /*message*/) { return false; }
  virtual void on_tick() {}
  // Called on the thread that saw the group fail.
  virtual void on_failure() {}
};

}  // namespace ddpffi
