// Anonymous memory that all ranks of a group map. It has no name, so nothing outlives the ranks.
#pragma once

#include <memory>

#include "control/team.h"
#include "tensor/bytes.h"

namespace ddpffi {

class SharedMemory {
 public:
  // Every rank calls. Each gets the whole, of `part_size` zeroed bytes a rank, of which the first
  // `committed` are backed by memory at once. If any rank cannot, all get null, and the reason.
  static std::shared_ptr<SharedMemory> share(const Team& team, WaitContext& waiter,
                                             size_t part_size, size_t committed, Text& why_not);
  // Backs these bytes with memory, so that running out is an error here and not a SIGBUS later.
  static void commit(Bytes bytes);

  SharedMemory(const Fd& file, size_t part_size, int64_t parts);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* part(int64_t rank) const { return base_ + static_cast<size_t>(rank) * part_size_; }
  size_t part_size() const { return part_size_; }

 private:
  size_t part_size_;
  size_t size_;
  std::byte* base_;
};

}  // namespace ddpffi
