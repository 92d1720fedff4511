// Finding the store, rank and size of a job from a URL and a launcher's variables.
#pragma once

#include <memory>
#include <string>

#include "store/store.h"

namespace ddpffi {

struct RendezvousPoint {
  std::shared_ptr<Store> store;
  int64_t rank = 0;
  int64_t size = 0;
};

// See PG_NewFromURL. With `join_stock`, the store is the one that stock init_process_group would
// make for this URL, before it adds its "default_pg" prefix.
RendezvousPoint open_rendezvous_point(const std::string& url, int64_t rank, int64_t size,
                                      Millis timeout, bool join_stock);

}  // namespace ddpffi
