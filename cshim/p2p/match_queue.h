// A queue of posted receives, or of unexpected messages. They match in the order of their arrival,
// and finding a match does not scan the queue.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "ddpffi.h"

namespace ddpffi {

// Items wait under a tag and a sender, which for a receive may be DDP_ANY_SOURCE.
template <class Item>
class MatchQueue {
 public:
  void add(int64_t tag, int64_t sender, Item item) {
    items_.emplace(Key{tag, sender, added_++}, std::move(item));
  }

  // Removes and returns the earliest item that matches.
  std::optional<Item> take(int64_t tag, int64_t sender) {
    auto best = items_.end();
    // Considers the first item of the lowest sender in [from, last]. Returns where to search next.
    const auto consider = [&](int64_t from, int64_t last) {
      const auto first = items_.lower_bound({tag, from, 0});
      if (first == items_.end() || first->first[0] != tag || first->first[1] > last)
        return last + 1;
      if (best == items_.end() || first->first[2] < best->first[2]) best = first;
      return first->first[1] + 1;
    };
    if (sender == DDP_ANY_SOURCE) {
      for (int64_t next = 0; next <= INT32_MAX;) next = consider(next, INT32_MAX);
    } else {
      consider(sender, sender);
      consider(DDP_ANY_SOURCE, DDP_ANY_SOURCE);
    }
    if (best == items_.end()) return std::nullopt;
    return std::move(items_.extract(best).mapped());
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (auto& [key, item] : items_) visit(item);
  }
  template <class Predicate>
  void remove_if(const Predicate& predicate) {
    for (auto each = items_.begin(); each != items_.end();) {
      each = predicate(each->second) ? items_.erase(each) : std::next(each);
    }
  }
  void clear() { items_.clear(); }

 private:
  // The tag, the sender, and the sequence number.
  using Key = std::array<int64_t, 3>;

  std::map<Key, Item> items_;
  int64_t added_ = 0;
};

}  // namespace ddpffi
