// Parcels as Gloo's sends and receives. Unlike its collectives, those can be cancelled, so a
// failure strands no thread.
#include "transport/network/gloo.h"

#include "base/process.h"
#include "base/serial_queue.h"
#include "torch/gloo_link.h"
#include "torch/setup_store.h"

namespace ddpffi {
namespace {

class GlooParcels final : public Gloo {
 public:
  GlooParcels(const Team& team, Watch& watch, const std::string& address)
      : link_(
            team, watch, c10::make_intrusive<LinkedSetupStore>(team, watch),
            [address] {
              return GlooLink::Devices{c10d::ProcessGroupGloo::createDeviceForHostname(address)};
            },
            0) {}

  void exchange(Watch& watch, Channel channel, const Parcels& receives,
                const Parcels& sends) override {
    std::unique_ptr<SerialQueue> waiter = borrow_waiter();
    const auto flight = std::make_shared<Flight>();
    post_all(*flight, channel, receives, sends);
    // Gloo's own waits cannot be polled.
    waiter->post([flight] { wait_for_all(*flight); });
    const auto missing = [&] { return Ranks{flight->peers[flight->awaited]}; };
    link_.await(flight->done, watch, Watch::kData, missing, [&] {
      for (const auto& work : flight->works) work->abort();
      waiter->stop();
    });
    if (flight->error) throw link_.explain(*flight->error);
    const std::lock_guard lock(mutex_);
    idle_waiters_.push_back(std::move(waiter));
  }

  void wake() override { link_.wake(); }

 private:
  struct Flight {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    Ranks peers;
    std::atomic<size_t> awaited{0};
    std::optional<Error> error;
    GlooLink::Flag done;
  };

  void post_all(Flight& flight, int64_t tag, const Parcels& receives, const Parcels& sends) {
    // These calls are no business of a Python mode or of the profiler.
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
    const at::DisableRecordFunctionGuard no_events;
    try {
      const NoSigpipe no_sigpipe;
      for (const Parcels* parcels : {&receives, &sends}) {
        for (const auto& [peer, data] : *parcels) {
          flight.works.push_back(link_.post(parcels == &sends, peer, tag, data));
          flight.peers.push_back(peer);
        }
      }
    } catch (...) {
      throw link_.explain(current_error());
    }
  }

  static void wait_for_all(Flight& flight) {
    try {
      for (size_t index = 0; index < flight.works.size(); ++index) {
        flight.awaited = index;
        flight.works[index]->wait(kForever);
      }
    } catch (...) {
      flight.error = current_error();
    }
    flight.done.set();
  }

  std::unique_ptr<SerialQueue> borrow_waiter() {
    const std::lock_guard lock(mutex_);
    if (idle_waiters_.empty()) return std::make_unique<SerialQueue>("ddpffi-gloo");
    std::unique_ptr<SerialQueue> waiter = std::move(idle_waiters_.back());
    idle_waiters_.pop_back();
    return waiter;
  }

  GlooLink link_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<SerialQueue>> idle_waiters_;
};

}  // namespace

void require_gloo(const char* /*user*/) {}

std::unique_ptr<Gloo> Gloo::connect(const Team& team, Watch& watch) {
  return std::make_unique<GlooParcels>(
      team, watch, team.roster().topology().transport_address(team.rank(), team.global_ranks()));
}

}  // namespace ddpffi
