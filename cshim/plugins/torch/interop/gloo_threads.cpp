#include "plugins/torch/interop/gloo_threads.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "base/poll.h"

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

// Returns the workers of all groups, since Gloo does not say whose they are. Those of other groups
// sleep often enough not to hold up the wait.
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
// sleep for ever. A worker that waits for a lock also sleeps, so each must be seen asleep several
// times.
void wait_until_done_or_stranded(const Future<>& done) {
  constexpr int kSamples = 5;
  constexpr Millis kSampleInterval{15};
  const auto is_done = [&] { return done.is_ready(); };
  for (int sample = 0; sample < kSamples && !poll_until(kSampleInterval, is_done); ++sample) {
    std::vector<fs::path> awake = worker_threads();
    // Without /proc the workers cannot be seen, so allow them more time.
    if (awake.empty()) poll_until(2 * kPollInterval, is_done);
    poll_until(kForever, [&] {
      std::erase_if(awake, is_asleep_or_gone);
      return is_done() || awake.empty();
    });
  }
}

}  // namespace ddpffi
