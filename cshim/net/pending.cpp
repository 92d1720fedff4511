#include "net/pending.h"

#include <algorithm>
#include <vector>

#include "base/scope_exit.h"
#include "net/socket.h"

namespace ddpffi {

PendingConnections::PendingConnections(int64_t expected, Judge judge, OnClose on_close)
    : limit_(std::min(64 + expected, descriptor_limit() / 4)),
      timeout_(host_timeout()),
      judge_(std::move(judge)),
      on_close_(std::move(on_close)) {}

int64_t PendingConnections::count_of_own_user() const {
  return std::ranges::count_if(connections_,
                               [](const auto& entry) { return entry.second.host.empty(); });
}

void PendingConnections::add(PendingConnection connection) {
  const int descriptor = connection.channel.socket().get();
  connections_.emplace(descriptor, std::move(connection));
  examine(descriptor);
  enforce_limit();
}

void PendingConnections::examine(int descriptor) {
  constexpr size_t kMaxUnread = 16 << 10;
  // The node is taken out first, because the judge may throw, or add other connections.
  auto node = connections_.extract(descriptor);
  if (!node) return;
  Channel& channel = node.mapped().channel;
  bool stays = false;
  const ScopeExit put_back_or_close([&] {
    if (stays) {
      connections_.insert(std::move(node));
    } else if (channel.socket()) {
      on_close_(channel.socket());
    }
  });
  channel.receive_once();
  channel.flush();
  stays = !judge_(node.mapped()) && !channel.ending() && channel.unread().size() <= kMaxUnread &&
          running_time() - node.mapped().since < timeout_;
}

void PendingConnections::examine_all() {
  std::vector<int> descriptors;
  descriptors.reserve(connections_.size());
  for (const auto& entry : connections_) descriptors.push_back(entry.first);
  for (const int descriptor : descriptors) examine(descriptor);
}

void PendingConnections::clear() {
  while (!empty()) close(connections_.begin()->first);
}

void PendingConnections::close(int descriptor) {
  on_close_(connections_.at(descriptor).channel.socket());
  connections_.erase(descriptor);
}

void PendingConnections::enforce_limit() {
  if (std::ssize(connections_) - count_of_own_user() <= limit_) return;
  std::map<std::string_view, int64_t> counts;
  for (const auto& [descriptor, pending] : connections_) {
    counts[pending.host] += pending.host.empty() ? 0 : 1;
  }
  const auto claim = [&](const auto& entry) {
    return std::pair(-counts[entry.second.host], entry.second.since);
  };
  close(std::ranges::min_element(connections_, {}, claim)->first);
}

}  // namespace ddpffi
