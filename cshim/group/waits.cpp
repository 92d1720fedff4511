#include "group/waits.h"

#include "group/open_groups.h"
#include "monitor/thread_wait.h"

namespace ddpffi {
namespace {

Json describe_thread(pthread_t thread, Millis timeout, int64_t rendezvous_size) {
  return Json::object({{"thread", static_cast<int64_t>(thread)},
                       {"timeout_ms", int64_t{timeout.count()}},
                       {"rendezvous_size", rendezvous_size}});
}

Json describe_message_wait(const MessageWait& wait) {
  return Json::object({{"call", concat(wait.call.describe(), " with tag ", wait.tag)},
                       {"peer", wait.peer == DDP_ANY_SOURCE ? Json() : Json(wait.peer)}});
}

Json describe_pending(Group& group, const Group::Pending& pending) {
  PeerTable& table = group.team().peer_table();
  const CallLog& log = table.call_log();
  Ranks pids;
  for (int64_t rank = 0; table.has_links() && rank < table.size(); ++rank) {
    pids.push_back(table.info(rank).pid);
  }
  const std::optional<MessageWait> message = log.message_wait();
  return Json::object({
      {"id", table.has_links() ? Json(std::to_string(table.unique_id())) : Json()},
      {"rank", table.rank()},
      {"pids", pids},
      {"has_failed", table.health().failure().has_value()},
      {"calls", log.calls()},
      {"messages", log.messages()},
      {"call", log.is_in_call() ? Json(log.last_call().describe()) : Json()},
      {"has_pending_calls", pending.has_calls},
      {"pending_messages", pending.messages.unfinished},
      {"unmatched_messages", pending.messages.unmatched},
      {"message_timeout_ms", int64_t{pending.messages.shortest_timeout.count()}},
      {"awaited_message", message ? describe_message_wait(*message) : Json()},
  });
}

}  // namespace

Json describe_waits() {
  std::vector<Json> threads;
  std::vector<Json> groups;
  for (const ThreadWait::Entry& wait : ThreadWait::all()) {
    threads.push_back(describe_thread(wait.thread, wait.timeout, wait.ranks));
  }
  for (const auto& group : open_groups()) {
    const std::optional<Group::Pending> pending = group->pending();
    if (!pending) continue;
    if (pending->runner != pthread_t{}) {
      threads.push_back(describe_thread(pending->runner, pending->call_timeout, 0));
    }
    groups.push_back(describe_pending(*group, *pending));
  }
  return Json::object({{"threads", threads}, {"groups", groups}});
}

}  // namespace ddpffi
