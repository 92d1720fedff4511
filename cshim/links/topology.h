// Where a job's ranks are, and which of them can share memory.
#pragma once

#include "base/text.h"
#include "net/address.h"

namespace ddpffi {

// A rank's position in a job, as the diagnostics number it.
struct JobPlace {
  auto fields() { return std::tie(job, size, rank); }

  std::string job;
  int64_t size = 0;
  int64_t rank = 0;
};

// The numeric addresses from which the ranks choose: see bootstrap/addresses.h.
struct AddressOffer {
  auto fields() { return std::tie(own, store); }

  // The first few of outside_interfaces().
  std::vector<std::string> own;
  // Where it has reached a store on another host, from the first of those. Empty if it has not.
  std::string store;
};

// What a rank tells the others about itself at the rendezvous.
struct PeerInfo {
  // Every release starts with `terms` and `secret`, so that different releases refuse each other.
  auto fields() {
    return std::tie(terms, secret, network, pid_space, pid, user, offer, socket_name, address, port,
                    launched_rank, witness_port, place, has_key, simulated_host);
  }

  // What all ranks must agree on, in words: "2 ranks, backend auto".
  std::string terms;
  // Whoever connects to this rank shows with it that they mean this group. It passes through the
  // store, so it keeps out other groups, and only the key keeps out other people.
  std::string secret;
  std::string network;
  std::string pid_space;
  int64_t pid = 0;
  int64_t user = 0;
  AddressOffer offer;
  // Where it listens. `socket_name` is empty if it may not use Unix sockets. `address` and `port`
  // are set only if the job has several hosts.
  std::string socket_name{};
  std::string address{};
  int64_t port = 0;
  // Its rank as `ddpffi run` counts, or -1: see diagnostics/launcher_report.h.
  int64_t launched_rank = -1;
  // Where its launcher would report its exit, at `address`, or 0: see links/vote_log.h.
  int64_t witness_port = 0;
  // Set if it already belongs to a job: see StallDetector::place_of_this_thread.
  std::optional<JobPlace> place{};
  // False with DDPFFI_KEY=none. It serves only to explain a mismatch.
  bool has_key = false;
  // DDPFFI_SIMULATED_HOST, by which a test divides one host into several.
  std::string simulated_host{};
};

// A host is the ranks of one user in one network namespace, whatever their host names say.
class Topology {
 public:
  explicit Topology(std::vector<PeerInfo> infos);

  int64_t size() const { return std::ssize(infos_); }
  const PeerInfo& info(int64_t rank) const { return infos_[rank]; }
  bool share_host(int64_t a, int64_t b) const { return host_of_[a] == host_of_[b]; }
  // The address at which rank `from` reaches `rank`.
  SocketAddress address_of(int64_t rank, int64_t from) const;

  // The following three number the ranks by their index in `members`.

  // The ranks of each host, with the hosts in the order of their first members.
  std::vector<Ranks> hosts_of(const Ranks& members) const;
  // Why they are not all on one host.
  Text why_apart(const Ranks& members) const;
  // Where `rank` should listen for a network transport: loopback if that reaches all members.
  std::string transport_address(int64_t rank, const Ranks& members) const;

 private:
  std::vector<PeerInfo> infos_;
  // The lowest rank of each rank's host.
  Ranks host_of_;
};

}  // namespace ddpffi
