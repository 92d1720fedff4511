// Moves buffers with Gloo's sends and receives. Unlike its collectives, those can be cancelled, so
// a failure leaves no thread stuck.
#include "transport/network/gloo.h"

#include "base/executor.h"
#include "plugins/torch/functions.h"
#include "plugins/torch/gloo/gloo_link.h"
#include "plugins/torch/gloo/setup_store.h"

namespace ddpffi {
namespace {

class TorchGloo final : public Gloo {
 public:
  TorchGloo(const Team& team, WaitContext& waiter, const std::string& address,
            const c10::intrusive_ptr<LinkedSetupStore>& store)
      : link_(
            team, waiter, store,
            [address] {
              return GlooLink::Devices{c10d::ProcessGroupGloo::createDeviceForHostname(address)};
            },
            0) {
    confirm_peers(waiter, *store);
  }

  void exchange(WaitContext& waiter, Channel channel, const PeerBuffers& receives,
                const PeerBuffers& sends) override {
    // Declared before `thread`, whose destructor waits for the job that uses them.
    Transfers transfers;
    std::unique_ptr<Executor> thread = borrow_thread();
    // If this fails for lack of threads, Gloo must not have been given the memory yet.
    thread->start();
    Future<> done;
    post_all(transfers, channel, receives, sends);
    // Gloo's own waits cannot be polled, so another thread makes them.
    thread->add(done.package([&transfers] {
      for (size_t index = 0; index < transfers.works.size(); ++index) {
        transfers.awaited = index;
        transfers.works[index]->wait(kForever);
      }
    }));
    const auto missing = [&] { return Ranks{transfers.peers[transfers.awaited]}; };
    link_.await(done, waiter, WaitContext::kData, missing, [&] {
      for (const auto& work : transfers.works) work->abort();
      thread->stop();
    });
    if (const auto error = catch_error([&] { done.get(); })) throw link_.explain(*error);
    const std::lock_guard lock(mutex_);
    idle_threads_.push_back(std::move(thread));
  }

  void wake() override { link_.wake(); }

 private:
  struct Transfers {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    Ranks peers;
    std::atomic<size_t> awaited{0};
  };

  // Gloo takes whoever connects first for the peer. So before any data moves, each peer must send
  // through Gloo the nonce that it has sent over the links.
  void confirm_peers(WaitContext& waiter, LinkedSetupStore& store) {
    std::map<int64_t, std::string> sent;
    std::map<int64_t, std::string> received;
    PeerBuffers sends;
    PeerBuffers receives;
    for (const int64_t peer : link_.team().others()) {
      sent[peer] = store.nonce_to(peer);
      received[peer].resize(store.nonce_from(peer, waiter).size());
      sends.push_back({peer, std::as_writable_bytes(std::span(sent[peer]))});
      receives.push_back({peer, std::as_writable_bytes(std::span(received[peer]))});
    }
    if (sends.empty()) return;
    exchange(waiter, kNonces, receives, sends);
    // A group that moves no bulk data keeps no thread for it.
    idle_threads_.clear();
    for (const auto& [peer, nonce] : received) {
      if (nonce == store.nonce_from(peer, waiter)) continue;
      const int64_t rank = link_.team().in_group(Ranks{peer})[0];
      throw link_.explain(
          Error(DDP_ERROR_SYSTEM,
                {"a stranger has connected to Gloo's port in the place of ", name_rank(rank)}));
    }
  }

  void post_all(Transfers& transfers, int64_t tag, const PeerBuffers& receives,
                const PeerBuffers& sends) {
    // Hide these internal calls from Python's dispatch modes and from the profiler.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    const at::DisableRecordFunctionGuard no_events;
    try {
      const NoSigpipe no_sigpipe;
      for (const PeerBuffers* buffers : {&receives, &sends}) {
        for (const auto& [peer, data] : *buffers) {
          transfers.works.push_back(link_.post(buffers == &sends, peer, tag, data));
          transfers.peers.push_back(peer);
        }
      }
    } catch (...) {
      throw link_.explain(current_error());
    }
  }

  std::unique_ptr<Executor> borrow_thread() {
    const std::lock_guard lock(mutex_);
    if (idle_threads_.empty()) return std::make_unique<Executor>("ddpffi-gloo");
    std::unique_ptr<Executor> thread = std::move(idle_threads_.back());
    idle_threads_.pop_back();
    return thread;
  }

  GlooLink link_;
  std::mutex mutex_;
  // Reused, since starting a thread takes longer than a small exchange.
  std::vector<std::unique_ptr<Executor>> idle_threads_;
};

}  // namespace

std::unique_ptr<Gloo> connect_gloo(const Team& team, WaitContext& waiter) {
  return std::make_unique<TorchGloo>(
      team, waiter,
      team.peer_table().topology().transport_address(team.rank(), team.global_ranks()),
      c10::make_intrusive<LinkedSetupStore>(team, waiter));
}

}  // namespace ddpffi
