#include "torch/gloo_threads.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "base/waiting.h"

namespace ddpffi {
namespace {

namespace fs = std::filesystem;

// The kernel's letter for the state of a thread that runs Gloo's collectives, and 0 for any other.
char worker_state(const fs::path& thread) {
  constexpr std::string_view kName = "(pt_gloo_runloop) ";
  std::string status;
  std::getline(std::ifstream(thread / "stat"), status);
  const size_t name = status.find(kName);
  return name == std::string::npos ? '\0' : status[name + kName.size()];
}

// Of all groups, since Gloo does not say which are whose. The others' sleep often enough.
std::vector<fs::path> worker_threads() {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry("/proc/self/task", error), end; !error && entry != end;
       entry.increment(error)) {
    if (worker_state(entry->path()) != 0) found.push_back(entry->path());
  }
  return found;
}

bool is_asleep_or_gone(const fs::path& thread) {
  const char state = worker_state(thread);
  return state == 'S' || state == 0;
}

}  // namespace

// With its connections closed, a worker can only finish some arithmetic or a copy, and then fail or
// fall asleep. Several looks tell that sleep from a moment's wait for a lock.
void wait_until_done_or_stranded(const std::atomic<bool>& done) {
  constexpr int kLooks = 5;
  constexpr Millis kBetweenLooks{15};
  const auto pause = [&](Millis length) {
    for (Deadline end(length); !done && !end.expired();) std::this_thread::sleep_for(Millis(1));
  };
  for (int look = 0; look < kLooks; ++look) {
    pause(kBetweenLooks);
    if (done) return;
    std::vector<fs::path> awake = worker_threads();
    // Without /proc, only time can tell.
    if (awake.empty()) pause(2 * kPollInterval);
    for (; !done && !awake.empty(); pause(Millis(1))) std::erase_if(awake, is_asleep_or_gone);
  }
}

}  // namespace ddpffi
