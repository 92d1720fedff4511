// Pairs messages with receives, each in the order in which it came, at a cost that does not grow
// with how many wait.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "ddpffi.h"

namespace ddpffi {

// Items wait under a tag and a sender, which for a receive may be DDP_ANY_SOURCE.
template <class Item>
class WaitingList {
 public:
  void add(int64_t tag, int64_t sender, Item item) {
    queues_[{tag, sender}].emplace_back(added_++, std::move(item));
  }

  // The earliest item that suits.
  std::optional<Item> take(int64_t tag, int64_t sender) {
    auto best = queues_.end();
    const auto consider = [&](auto queue) {
      if (queue == queues_.end()) return;
      if (best == queues_.end() || queue->second[0].first < best->second[0].first) best = queue;
    };
    if (sender == DDP_ANY_SOURCE) {
      auto queue = queues_.lower_bound({tag, sender});
      for (; queue != queues_.end() && queue->first.first == tag; ++queue) consider(queue);
    } else {
      consider(queues_.find({tag, sender}));
      consider(queues_.find({tag, DDP_ANY_SOURCE}));
    }
    if (best == queues_.end()) return std::nullopt;
    std::optional<Item> item = std::move(best->second[0].second);
    best->second.pop_front();
    if (best->second.empty()) queues_.erase(best);
    return item;
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (auto& [key, queue] : queues_) {
      for (auto& [number, item] : queue) visit(item);
    }
  }
  void clear() { queues_.clear(); }

 private:
  std::map<std::pair<int64_t, int64_t>, std::deque<std::pair<uint64_t, Item>>> queues_;
  uint64_t added_ = 0;
};

}  // namespace ddpffi
