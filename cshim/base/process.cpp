#include "base/process.h"

#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>

#include "base/error.h"
#include "base/scope_exit.h"

namespace ddpffi {
namespace {

std::atomic<uint64_t> generation{0};
thread_local bool is_library_thread = false;

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++generation; });
}

std::string describe_limit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return "unlimited";
  return concat(resource == RLIMIT_AS ? limit.rlim_cur / 1024 : limit.rlim_cur);
}

sigset_t only_sigpipe() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGPIPE);
  return set;
}

}  // namespace

uint64_t fork_generation() { return generation.load(std::memory_order_relaxed); }

std::thread start_library_thread(const char* name, std::function<void()> body) {
  // The new thread inherits this mask, so there is no moment at which it could take a signal.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const ScopeExit restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  try {
    return std::thread([name, body = std::move(body)] {
      is_library_thread = true;
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw system_error(error.code().value(),
                       {"cannot start a thread: ", error.code().message(),
                        "; the limit on processes (ulimit -u) is ", describe_limit(RLIMIT_NPROC),
                        ", and on memory (ulimit -v) ", describe_limit(RLIMIT_AS)});
  }
}

bool on_library_thread() { return is_library_thread; }

AsLibraryThread::AsLibraryThread() : was_library_thread_(std::exchange(is_library_thread, true)) {}

AsLibraryThread::~AsLibraryThread() { is_library_thread = was_library_thread_; }

void finish_thread(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
}

NoSigpipe::NoSigpipe() {
  const sigset_t sigpipe = only_sigpipe();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
  was_blocked_ = sigismember(&before, SIGPIPE) != 0;
}

NoSigpipe::~NoSigpipe() {
  if (was_blocked_) return;
  const sigset_t sigpipe = only_sigpipe();
  const timespec at_once{};
  sigtimedwait(&sigpipe, nullptr, &at_once);
  pthread_sigmask(SIG_UNBLOCK, &sigpipe, nullptr);
}

std::chrono::system_clock::time_point process_start() {
  constexpr int kFieldsAfterName = 19;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  auto fields = in_classic_locale(std::istringstream(line.substr(line.rfind(')') + 1)));
  for (int field = 0; field < kFieldsAfterName; ++field) fields >> line;
  double ticks = 0;
  if (!(fields >> ticks)) return std::chrono::system_clock::now();
  timespec since_boot{};
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  // The start is rounded down to a tick.
  const std::chrono::duration<double> start((ticks + 1) /
                                            static_cast<double>(sysconf(_SC_CLK_TCK)));
  const auto age = std::chrono::seconds(since_boot.tv_sec) +
                   std::chrono::nanoseconds(since_boot.tv_nsec) - start;
  return std::chrono::system_clock::now() -
         std::chrono::duration_cast<std::chrono::microseconds>(age);
}

std::string random_token() {
  std::array<uint8_t, 32> digits{};
  if (getentropy(digits.data(), digits.size()) != 0) fail_errno("get random bytes");
  std::string token;
  for (const uint8_t digit : digits) token += "0123456789abcdef"[digit % 16];
  return token;
}

}  // namespace ddpffi
