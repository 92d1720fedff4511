#include "transport/network/gloo.h"

#include <sched.h>

#include "base/future.h"
#include "transport/network/choice.h"
#include "transport/network/linked_store.h"

namespace ddpffi {
namespace {

int32_t slot_of(Gloo::Channel channel, uint64_t number) {
  return static_cast<int32_t>((number << 3 | channel) & INT32_MAX);
}

std::unique_ptr<GlooTransfer> post_to(GlooContext& context, bool is_send, int64_t peer,
                                      int32_t slot, Bytes data) {
  // Gloo's write to a dead peer raises SIGPIPE.
  const NoSigpipe no_sigpipe;
  return context.post(is_send, peer, slot, data);
}

// Gloo's thread inherits this. It spins while a thread that is posting holds a pair's lock, so if
// it preempted that thread, it would spin for a whole time slice.
void never_preempt() {
  const sched_param no_priority{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

// Gloo takes whoever connects first for the peer. So before any data moves, each peer must send
// through Gloo the nonce that it has sent over the links.
void confirm_peers(Gloo& gloo, WaitContext& waiter, LinkedStore& store) {
  std::map<int64_t, std::array<std::string, 2>> received_and_sent;
  for (const int64_t peer : gloo.team().others()) {
    received_and_sent[peer] = {std::string(store.nonce_from(peer, waiter).size(), '\0'),
                               store.nonce_to(peer)};
  }
  std::multimap<int64_t, std::unique_ptr<GlooTransfer>> transfers;
  for (auto& [peer, nonces] : received_and_sent) {
    for (const bool is_send : {false, true}) {
      const Bytes nonce = std::as_writable_bytes(std::span(nonces[is_send ? 1 : 0]));
      transfers.emplace(peer, gloo.post(is_send, peer, Gloo::kControl, 0, nonce));
    }
  }
  for (const auto& [peer, transfer] : transfers) {
    gloo.wait(*transfer, waiter, WaitContext::kData, {peer});
  }
  for (const auto& [peer, nonces] : received_and_sent) {
    if (nonces[0] == store.nonce_from(peer, waiter)) continue;
    throw gloo.fail(
        Error(DDP_ERROR_SYSTEM, {"a stranger has connected to Gloo's port in the place of ",
                                 name_rank(gloo.team().in_group(peer))}));
  }
}

}  // namespace

std::unique_ptr<Gloo> Gloo::connect(const Team& team, WaitContext& waiter) {
  const auto store = std::make_shared<LinkedStore>(team, waiter, setup_timeout(waiter));
  const GlooSetup setup{
      static_cast<int>(team.rank()), static_cast<int>(team.size()),
      team.peer_table().topology().transport_address(team.rank(), team.global_ranks()), store,
      setup_timeout(waiter)};
  auto gloo =
      std::make_unique<Gloo>(team, waiter, store->ports, [setup, connect = gloo_engine().connect] {
        never_preempt();
        return connect(setup);
      });
  confirm_peers(*gloo, waiter, *store);
  store->ports.close_own();
  return gloo;
}

// Connecting cannot be interrupted, so it runs on a thread that can be abandoned. The threads that
// Gloo starts inherit that thread's mask, which blocks all signals.
Gloo::Gloo(Team team, WaitContext& waiter, GlooPorts& ports, Connect connect)
    : team_(std::move(team)) {
  // Gloo aborts the process if it runs out of descriptors. It needs a socket for each peer, a
  // listener, an epoll, and a few more while it sets those up.
  require_spare_descriptors(team_.size() + 5, "connecting Gloo");
  Future<std::unique_ptr<GlooContext>> result;
  result.start("ddpffi-gloo", std::move(connect));
  while (!result.wait_for(waiter.next_sleep())) {
    waiter.check(team_, WaitContext::kWholeTeam, [&] { return team_.others(); });
    ports.throw_if_blocked();
  }
  try {
    context_ = result.get();
  } catch (...) {
    const Error error = current_error();
    if (error.code() == DDP_ERROR_SYSTEM) throw Error(error);
    throw team_.health().await_cause().value_or(ports.explain(error.what()).value_or(error));
  }
}

std::unique_ptr<GlooTransfer> Gloo::post(bool is_send, int64_t peer, Channel channel,
                                         uint64_t number, Bytes data) {
  try {
    return post_to(*context_, is_send, peer, slot_of(channel, number), data);
  } catch (...) {
    throw explain(current_error());
  }
}

std::unique_ptr<GlooTransfer> Gloo::try_post(bool is_send, int64_t peer, Channel channel,
                                             uint64_t number, Bytes data) {
  std::unique_ptr<GlooTransfer> posted;
  catch_error([&] { posted = post_to(*context_, is_send, peer, slot_of(channel, number), data); });
  return posted;
}

bool Gloo::wait_briefly(GlooTransfer& transfer) {
  try {
    const PeerTable::TickListener listener(team_.peer_table(), [&] { transfer.wake(); });
    // The ticks stop once a failed group is closed.
    if (team_.health().troubled() && team_.health().failure()) return false;
    return transfer.wait(kForever);
  } catch (...) {
    throw explain(current_error());
  }
}

void Gloo::wait(GlooTransfer& transfer, WaitContext& waiter, WaitContext::Need need,
                const Ranks& peers) {
  while (!wait_briefly(transfer)) {
    const auto error = catch_error([&] { waiter.check(team_, need, [&] { return peers; }); });
    if (!error) continue;
    // The news of a peer's exit may have woken a wait whose transfer has ended. A tick may have
    // too, so it takes two more waits to be sure. If they time out, the connections are closed.
    bool has_ended = false;
    if (error->code() == DDP_ERROR_PEER_LOST && !team_.health().failure()) {
      catch_error([&] { has_ended = transfer.wait(Millis(1)) || transfer.wait(Millis(1)); });
    }
    if (has_ended) return;
    throw fail(*error);
  }
}

// The peers are told the cause first, or they would blame this rank for the closed connections.
Error Gloo::fail(const Error& error) {
  Error first = team_.peer_table().fail(error);
  disconnect();
  return first;
}

Error Gloo::explain(const Error& gloo_error) {
  if (gloo_error.code() == DDP_ERROR_SYSTEM) return fail(gloo_error);
  const Error unexplained(DDP_ERROR_PEER_LOST, {"Gloo failed: ", gloo_error.text()});
  return fail(team_.health().await_cause().value_or(unexplained));
}

// Gloo has no working abort, but a receive that times out closes all connections.
void Gloo::disconnect() {
  std::call_once(disconnected_, [&] {
    constexpr int32_t kUnusedSlot = INT32_MAX - 7;
    for (const int64_t peer : team_.others()) {
      std::byte unused{};
      // It throws because it has timed out, or because the connection was closed already.
      catch_error(
          [&] { post_to(*context_, false, peer, kUnusedSlot, {&unused, 1})->wait(Millis(1)); });
    }
  });
}

}  // namespace ddpffi
