// Calls on strings of bytes whose lengths the other ranks do not know.
#pragma once

#include <span>
#include <string_view>

#include "group/group.h"

namespace ddpffi {

using Values = std::vector<std::string>;
using ValueViews = std::span<const std::string_view>;

// Each call moves the lengths and then the bytes. Among stock ranks it sends the same tensors as
// torch.distributed's calls on objects, which pad every value to the longest.
class ValueCall {
 public:
  ValueCall(Group& group, Millis timeout)
      : group_(group), timeout_(timeout), has_c10d_peers_(group.options().join_stock) {}

  Values all_gather(std::string_view mine) { return collect(mine, std::nullopt); }
  // Returns nothing, except on the root.
  Values gather(std::string_view mine, int64_t root) { return collect(mine, root); }
  // Reads `values` only on the root, and returns nothing there.
  Values broadcast(ValueViews values, int64_t count, int64_t root);
  std::string scatter(ValueViews values, int64_t root);
  void send(ValueViews values, int64_t destination, int64_t tag);
  // Sets `source` to the sender.
  Values receive(int64_t count, int64_t& source, int64_t tag);

 private:
  Request request(Op op, const char* label, int64_t root) const;
  template <class Fill>
  void run(Op op, const char* label, int64_t root, const Fill& fill);
  int64_t transfer(Op op, Tensor tensor, int64_t peer, int64_t tag,
                   std::optional<int64_t> value_count = {}, bool is_private = false);
  Values collect(std::string_view mine, std::optional<int64_t> root);

  Group& group_;
  Millis timeout_;
  bool has_c10d_peers_;
};

}  // namespace ddpffi
