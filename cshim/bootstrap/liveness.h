// Notices a death among ranks that are still in the rendezvous, and so have no links yet.
//
// Each rank takes a ticket from the store, listens, and connects to the ranks with the tickets
// before and after its own. Nothing is sent or accepted. A rank that leaves removes its ticket
// first, so a connection that ends while the ticket is there means a death. Whoever sees one puts a
// notice in the store.
//
// A store may hold the tickets and notices of earlier jobs. So a rank believes one only if it has
// this group's size, was written after this process started and after this rank's last rendezvous,
// and has not been believed before. It must also be of this job, since another may share the store.
// Hosts' clocks may differ, so those times are the server's if it tells them, and a notice that
// comes while the rank is there needs no time.
#pragma once

#include "base/wire.h"
#include "bootstrap/job_tokens.h"
#include "net/socket.h"
#include "store/store.h"

namespace ddpffi {

class Liveness {
 public:
  Liveness(Store store, int64_t rank, int64_t size, JobTokens tokens)
      : store_(std::move(store)), rank_(rank), size_(size), tokens_(std::move(tokens)) {}

  void arrive(const Route& to_store);
  // Throws the error of a new notice, or of a neighbour's death.
  void poll_failures();
  // Throws if the store's server has had no room for a client, which may have been a rank.
  void poll_server();
  // Waits a moment for ranks that have yet to come, so that they can read the notice.
  void await_arrivals(const Store& store) const;
  // The error of a notice of this job that was there when the rank came. It may be an older one's.
  const std::optional<Error>& earlier_failure() const { return earlier_failure_; }
  // Makes the peers throw `error`, even those that come later. For this and for leave(),
  // `store` should have a short timeout.
  void post_notice(const Store& store, const Error& error, const std::string& token) const;
  void leave(const Store& store, bool succeeded);

 private:
  // Different releases may share a store, so the layouts of these three are fixed.
  struct Stamp {
    auto fields() { return std::tie(token, time, size); }

    std::string token;
    // Milliseconds on the wall clock of the store's server, or else of the writer.
    int64_t time = 0;
    int64_t size = 0;
  };
  struct Ticket {
    auto fields() { return std::tie(stamp, rank, network, address, port); }

    Stamp stamp;
    int64_t rank = 0;
    // Empty if the rank has no Unix socket, which is otherwise named after the stamp's token.
    std::string network{};
    // Empty if it has no TCP socket.
    std::string address{};
    int64_t port = 0;
  };
  struct Notice {
    auto fields() { return std::tie(stamp, error); }

    Stamp stamp;
    PackedError error;
  };
  struct Neighbour {
    // -1 for the one before, and 1 for the one after.
    int64_t step;
    int64_t ticket = 0;
    Stamp stamp{};
    int64_t rank = 0;
    Fd socket{};
  };

  int64_t now() const { return wall_time() + clock_offset_; }
  // Empty, with errno set, if the ticket's rank cannot be reached.
  Fd start_connecting_to(const Ticket& ticket) const;
  void connect_to(Neighbour& neighbour);
  // Whether to believe the stamp, by the rule above. True at most once for each stamp.
  bool note_if_new(const Stamp& stamp) const;

  const Store store_;
  const int64_t rank_;
  const int64_t size_;
  const JobTokens tokens_;
  std::string network_;
  // How far the server's clock is ahead of this host's.
  int64_t clock_offset_ = 0;
  // What the store held when this rank came.
  std::optional<std::string> first_notice_;
  std::string first_refusals_;
  std::optional<Error> earlier_failure_;
  int64_t ticket_ = 0;
  std::vector<Fd> listeners_;
  Neighbour before_{-1};
  Neighbour after_{1};
};

}  // namespace ddpffi
