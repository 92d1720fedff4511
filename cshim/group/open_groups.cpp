#include "group/open_groups.h"

#include <cstdlib>

#include "base/process.h"
#include "base/warning.h"

namespace ddpffi {
namespace {

struct OpenGroups {
  std::vector<std::weak_ptr<Group>> all;
  bool has_lost_work = false;

  void after_fork() { *this = {}; }
};

// Our threads must not be inside torch while its static objects are destroyed.
void close_open_groups(int status, void* /*unused*/) {
  const bool has_lost_work = prepare_exit(status);
  for (const auto& group : open_groups()) group->close(Closing::kOnError);
  // glibc goes on with the remaining exit handlers, and then uses this status.
  if (has_lost_work && status == 0) std::exit(EXIT_FAILURE);
}

}  // namespace

std::shared_ptr<Group> register_open_group(std::shared_ptr<Group> group) {
  [[maybe_unused]] static const int registered = on_exit(close_open_groups, nullptr);
  auto groups = ProcessWide<OpenGroups>::lock();
  std::erase_if(groups->all, [](const auto& weak) { return weak.expired(); });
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
    // Ended messages may have tensors of the runtime's still to let go.
    for (Deadline limit(Millis(1000)); !group->transfers_have_settled() && !limit.expired();) {
      std::this_thread::sleep_for(Millis(1));
    }
    report_at_exit(group->unreported()->take_all());
  }
  return ProcessWide<OpenGroups>::lock()->has_lost_work;
}

void report_at_exit(const std::optional<Error>& lost) {
  if (!lost) return;
  ProcessWide<OpenGroups>::lock()->has_lost_work = true;
  warn(DDP_WARNING_LOST_WORK, lost->what());
}

}  // namespace ddpffi
