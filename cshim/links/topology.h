// Where a job's ranks are, and which of them can share memory.
#pragma once

#include "base/text.h"
#include "net/address.h"

namespace ddpffi {

// What a rank tells the others about itself when they meet.
struct Card {
  static Card unpack(std::string_view bytes);
  std::string pack() const;

  // What all ranks must agree on, in words: "2 ranks, backend auto".
  std::string terms;
  // Whoever connects to this rank proves with it that they belong to the job.
  std::string secret;
  std::string network;
  std::string pid_space;
  int64_t pid = 0;
  int64_t user = 0;
  // An address that other hosts can probably reach, or nothing.
  std::string address_hint;
  // Where it listens. The name is empty if it may not use Unix sockets, and the other two are
  // unless the job has several hosts.
  std::string socket_name{};
  std::string address{};
  int64_t port = 0;
  // See fault_report.h.
  int64_t launched_rank = -1;
  // Its place in a job that it belongs to already: see inquiry.h.
  std::string place{};
};

// A host is the ranks of one user in one network namespace, whatever their host names say.
class Topology {
 public:
  explicit Topology(std::vector<Card> cards);

  int64_t size() const { return std::ssize(cards_); }
  const Card& card(int64_t rank) const { return cards_[rank]; }
  bool share_host(int64_t a, int64_t b) const { return host_of_[a] == host_of_[b]; }
  SocketAddress address_of(int64_t rank, int64_t caller) const;

  // The answers of these three number the ranks by their place in `members`.

  // In the order of their first members.
  std::vector<Ranks> hosts_of(const Ranks& members) const;
  // Why they are not all on one host.
  Text why_apart(const Ranks& members) const;
  // Where `rank` should listen for a network transport: loopback if that reaches all members.
  std::string transport_address(int64_t rank, const Ranks& members) const;

 private:
  std::vector<Card> cards_;
  // The lowest rank of each rank's host.
  Ranks host_of_;
};

}  // namespace ddpffi
