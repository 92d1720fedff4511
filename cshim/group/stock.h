// A rank among stock torch.distributed ranks: it must send exactly what one of those would.
#pragma once

#include "group/mailbox.h"
#include "store/store.h"

namespace ddpffi {

// Defined in torch/:

// Every rank calls, or does as stock does to make its default group.
std::unique_ptr<Transport> join_stock_ranks(const Team& team, Watch& watch, const Store& store);
// `transport` came from join_stock_ranks.
std::unique_ptr<Mailbox> make_stock_mailbox(Transport& transport);
// Refuses a valid request that stock ranks have no counterpart to.
void require_stock_support(const Request& request);

}  // namespace ddpffi
