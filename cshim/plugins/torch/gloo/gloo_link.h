// c10d's ProcessGroupGloo, with waits that notice interrupts, timeouts and lost ranks.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "control/team.h"
#include "tensor/bytes.h"

namespace ddpffi {

// Bytes as a tensor that Gloo accepts.
at::Tensor wrap_for_gloo(Bytes bytes, at::ScalarType type = at::kByte);

class GlooLink {
 public:
  using Devices = std::vector<std::shared_ptr<gloo::transport::Device>>;

  // Set by the thread that Gloo's work ends on.
  class Flag {
   public:
    void set();
    void wake();
    void sleep(Millis longest);
    const std::atomic<bool>& is_set() const { return is_set_; }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<bool> is_set_{false};
  };

  // Every rank of `team` calls. Only Gloo's own collectives need `threads`.
  GlooLink(Team team, Watch& watch, c10::intrusive_ptr<c10d::Store> store,
           std::function<Devices()> make_devices, int threads);
  GlooLink(const GlooLink&) = delete;
  GlooLink& operator=(const GlooLink&) = delete;

  const Team& team() const { return team_; }
  c10d::Backend& backend() const { return *backend_; }
  // Gloo aborts the process if a message is larger than its receive.
  c10::intrusive_ptr<c10d::Work> post(bool sending, int64_t peer, int64_t tag, Bytes data) const;

  // Waits for the flag. If that is in vain, it fails the group and closes all connections, and then
  // `drain` must see to it that Gloo lets go of the caller's memory.
  void await(Flag& done, Watch& watch, Watch::Need need, const Watch::Missing& missing,
             const std::function<void()>& drain);
  // From any thread: makes those waits look at the group's health now.
  void wake();
  // Fails the group with the likely cause of an error of Gloo's, and closes all connections.
  Error explain(const Error& gloo_error);
  // Closes every connection.
  void sever();
  // For when the destructor would wait for a thread that never wakes.
  void leak() { [[maybe_unused]] const auto* leaked = c10::intrusive_ptr(backend_).release(); }

 private:
  const Team team_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::mutex mutex_;
  std::set<Flag*> awaited_;
};

}  // namespace ddpffi
