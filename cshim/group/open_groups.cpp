#include "group/open_groups.h"

#include <cstdlib>

#include "base/poll.h"
#include "base/process.h"

namespace ddpffi {
namespace {

struct OpenGroups {
  std::vector<std::weak_ptr<Group>> all;

  void after_fork() { *this = {}; }
};

// Our threads must not be inside torch while its static objects are destroyed.
void close_open_groups(int status, void* /*unused*/) {
  const bool work_was_lost = prepare_exit(status);
  for (const auto& group : open_groups()) group->close(Closing::kOnError);
  // glibc goes on with the remaining exit handlers, and then uses this status.
  if (work_was_lost && status == 0) std::exit(EXIT_FAILURE);
}

}  // namespace

std::shared_ptr<Group> register_open_group(std::shared_ptr<Group> group) {
  [[maybe_unused]] static const int registered = on_exit(close_open_groups, nullptr);
  auto groups = ProcessWide<OpenGroups>::lock();
  // Pruning only when the list would grow keeps the cost of many groups linear.
  if (groups->all.size() == groups->all.capacity()) {
    std::erase_if(groups->all, [](const auto& weak) { return weak.expired(); });
    groups->all.reserve(2 * groups->all.size());
  }
  groups->all.push_back(group);
  return group;
}

std::vector<std::shared_ptr<Group>> open_groups() {
  const std::vector<std::weak_ptr<Group>> all = ProcessWide<OpenGroups>::lock()->all;
  std::vector<std::shared_ptr<Group>> open;
  for (const auto& weak : all) {
    if (auto group = weak.lock()) open.push_back(std::move(group));
  }
  return open;
}

bool prepare_exit(int exit_status) {
  for (const auto& group : open_groups()) {
    group->finish_work(exit_status == 0 ? Closing::kClean : Closing::kOnError);
    // The runtime's tensors must be released before it shuts down, even those of ended messages.
    poll_until(Millis(1000), [&] { return group->transfers_have_settled(); });
    report_at_exit(group->unreported()->take_all());
  }
  return has_lost_work();
}

}  // namespace ddpffi
