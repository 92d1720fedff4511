// Notices a death among ranks that are still meeting, and so have no links yet.
//
// Each rank takes a ticket from the store, listens, and connects to the ranks with the tickets
// before and after its own. Nothing is sent or accepted. A rank that leaves removes its ticket
// first, so a connection that ends while the ticket is there means a death. Whoever sees one puts a
// notice in the store.
//
// A store outlives jobs, so a rank believes only what a meeting of its size wrote since its process
// started and since it last left a meeting, and only once.
#pragma once

#include "base/error.h"
#include "net/socket.h"
#include "store/store.h"

namespace ddpffi {

class Presence {
 public:
  Presence(Store store, int64_t rank, int64_t size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  void arrive();
  // Throws what a notice says, or a death that it sees.
  void look_around();
  // Through a store that does not wait long. The peers get `for_peers`, also if they come later.
  void post_notice(const Store& store, const Error& for_peers) const;
  void leave(const Store& store, bool has_met);

 private:
  // What a ticket says, and a notice too.
  struct Stamp {
    std::string token;
    int64_t time = 0;
    int64_t size = 0;
  };
  struct Neighbour {
    // -1 for the one before, and 1 for the one after.
    int64_t step;
    int64_t ticket = 0;
    Stamp stamp{};
    int64_t rank = 0;
    Fd socket{};
  };

  void watch(Neighbour& neighbour);
  void post_notice(const Store& store, const std::string& token, const Error& error) const;
  bool is_news(const Stamp& stamp) const;

  const Store store_;
  const int64_t rank_;
  const int64_t size_;
  std::string network_;
  int64_t ticket_ = 0;
  std::vector<Fd> listeners_;
  Neighbour before_{-1};
  Neighbour after_{1};
};

}  // namespace ddpffi
