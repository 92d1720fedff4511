// Runs the library without torch, with ranks as threads, for the sanitizers.
// Usage: threaded_ranks SCENARIO RANKS CORES [NETWORK_NAMESPACE for each rank]
#include <fcntl.h>
#include <sched.h>

#include <cstdio>
#include <thread>

#include "scenarios.h"
#include "store/tcp_store.h"
#include "transport/network/choice.h"

// The Gloo plug-in is linked in, if the system has libgloo.
extern "C" [[gnu::weak]] const void* ddpffi_start_plugin();

namespace {
int pretended_cores = 0;
}

// NOLINTNEXTLINE(*-reserved-identifier): the linker's name
extern "C" int __wrap_sched_getaffinity(pid_t /*process*/, size_t size, cpu_set_t* cores) {
  CPU_ZERO_S(size, cores);
  for (int core = 0; core < pretended_cores; ++core) CPU_SET_S(core, size, cores);
  return 0;
}

// GCC 12's ThreadSanitizer does not know this way to lock.
// NOLINTNEXTLINE(*-reserved-identifier): the linker's name
extern "C" int __wrap_pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t /*clock*/,
                                              const timespec* /*end*/) {
  return pthread_mutex_lock(mutex);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a rank that throws ends the process with its message
int main(int count, char** arguments) {
  using namespace ddpffi;
  if (count < 4) return 2;
  if (ddpffi_start_plugin != nullptr)
    chosen_gloo = static_cast<const GlooEngine*>(ddpffi_start_plugin());
  Scenarios scenarios = engine_scenarios();
  scenarios.merge(group_scenarios());
  scenarios.merge(training_scenarios());
  const int64_t size = std::stoll(arguments[2]);
  pretended_cores = std::stoi(arguments[3]);

  TcpOptions options;
  options.host = "127.0.0.1";
  options.tenancy.emplace();
  const std::shared_ptr<Store> server = open_tcp_store(options);
  options.tenancy.reset();
  options.port = server->port().value_or(0);
  const std::shared_ptr<Store> in_memory = open_hash_store(kTestTimeout);
  std::barrier everyone(size);
  std::vector<std::jthread> threads(size);
  for (int64_t rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const std::shared_ptr<Store> store = open_tcp_store(options);
      if (4 + rank < count) {
        const Fd host(open(arguments[4 + rank], O_RDONLY | O_CLOEXEC), "open a namespace");
        if (setns(host.get(), CLONE_NEWNET) != 0) fail_errno("enter a namespace");
      }
      scenarios.at(arguments[1])({rank, size, count > 4 ? in_memory : store, everyone});
    });
  }
  threads.clear();
  std::puts("passed");
}
