// Runs the library on the stand-in for CUDA, and prints each rank's exit status.
// Usage: gpu_ranks SCENARIO[+views] BACKEND RANKS STORE_FILE
#include "gpu_ranks.h"

#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

#include "gpu_model.h"

using namespace ddpffi;

// NOLINTNEXTLINE(bugprone-exception-escape): a rank that throws ends with its message
int main(int count, char** arguments) {
  if (count != 5) return 2;
  GpuScenarios scenarios = gpu_call_scenarios();
  scenarios.merge(gpu_order_scenarios());
  scenarios.merge(gpu_training_scenarios());
  scenarios.merge(gpu_work_scenarios());
  std::string_view name = arguments[1];
  gradient_as_bucket_view = name.ends_with("+views");
  name = name.substr(0, name.find('+'));
  const int32_t size = std::stoi(arguments[3]);
  stand_in::set_up_job();
  std::vector<pid_t> ranks;
  for (int32_t rank = 0; rank < size; ++rank) {
    if (ranks.emplace_back(fork()) != 0) continue;
    // A wait that nothing ends fails the test.
    alarm(100);
    stand_in::set_up_rank(rank, size);
    GroupOptions options;
    options.backend = arguments[2];
    options.timeout = std::chrono::minutes(5);
    job_store =
        open_rendezvous_point(concat("file://", arguments[4]), rank, size, options.timeout, false)
            .store;
    const auto group = form_group(job_store, rank, size, options);
    scenarios.at(name)(group);
    group->close();
    stand_in::synchronize_device();
    _exit(0);
  }
  for (const pid_t rank : ranks) {
    int status = 0;
    waitpid(rank, &status, 0);
    std::cout << (WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status)) << '\n';
  }
}
