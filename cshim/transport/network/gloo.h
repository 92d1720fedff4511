// Gloo's connections between the ranks of a team, with waits that notice interrupts, timeouts and
// lost ranks. Only its sends and receives are used, since its collectives cannot be cancelled.
#pragma once

#include "control/team.h"
#include "loader/gloo_engine.h"
#include "net/foreign_sockets.h"
#include "tensor/bytes.h"

namespace ddpffi {

class Gloo {
 public:
  // Transfers on different channels may be posted in any order. Each series of collectives has one
  // channel for what it sends first, and the next one for what it passes on.
  enum Channel : uint8_t { kControl, kMessages, kFirstCollective, kSecondCollective = 4 };
  using Connect = std::function<std::unique_ptr<GlooContext>()>;

  // Every rank of `team` calls. The waiter's scope says whether that is a step of the whole
  // group's, or concerns a pair alone.
  static std::unique_ptr<Gloo> connect(const Team& team, WaitContext& waiter);
  // The same, with a context that the caller makes. `connect` must own all that it uses, and its
  // store must tell `ports` what passes through it.
  Gloo(Team team, WaitContext& waiter, GlooPorts& ports, Connect connect);
  // Our own timeout must expire before Gloo's, because only ours can name the late ranks.
  static Millis setup_timeout(const WaitContext& waiter) {
    return waiter.timeout() + std::chrono::seconds(5);
  }

  const Team& team() const { return team_; }
  GlooContext& context() const { return *context_; }

  // If any of these three throws, the group has failed and all connections are closed.

  // A send matches the peer's next receive with the same channel and `number`. The two must have
  // the same size.
  std::unique_ptr<GlooTransfer> post(bool is_send, int64_t peer, Channel channel, uint64_t number,
                                     Bytes data);
  // Returns true once the transfer has ended, or false after a tenth of a second at most.
  bool wait_briefly(GlooTransfer& transfer);
  void wait(GlooTransfer& transfer, WaitContext& waiter, WaitContext::Need need,
            const Ranks& peers);

  // As post(), for a thread that must not wait for the cause of an error. Returns null instead.
  std::unique_ptr<GlooTransfer> try_post(bool is_send, int64_t peer, Channel channel,
                                         uint64_t number, Bytes data);

  // Fails the group, and closes all connections. Returns the group's first failure.
  Error fail(const Error& error);
  // The same, but with the likely cause of an error of Gloo's.
  Error explain(const Error& gloo_error);
  void disconnect();

 private:
  const Team team_;
  std::unique_ptr<GlooContext> context_;
  std::once_flag disconnected_;
};

}  // namespace ddpffi
