// Communicators on one GPU can deadlock unless all ranks issue their calls in one order. So a
// process issues them, stock torch.distributed's too, in the order in which they were made.
#pragma once

#include <cstdint>

namespace ddpffi {

// A call's place in that order, from when it is made until it has been issued or has failed.
class NcclPlace {
 public:
  NcclPlace();
  NcclPlace(const NcclPlace&) = delete;
  NcclPlace& operator=(const NcclPlace&) = delete;
  ~NcclPlace();

  bool is_first() const;

 private:
  uint64_t number_;
};

// `listener` runs on the caller's thread before each place is given, and may make calls of its own.
void listen_for_nccl_calls(void (*listener)());

}  // namespace ddpffi
