#include "base/process.h"

#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <random>

#include "base/error.h"

namespace ddpffi {
namespace {

std::atomic<uint64_t> generation{0};
thread_local bool is_library_thread = false;

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++generation; });
}

// A new thread inherits its creator's mask, which leaves no moment in which it takes a signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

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
  const SignalsBlocked blocked;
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

std::string random_token() {
  std::random_device source("/dev/urandom");
  std::string token;
  for (int i = 0; i < 32; ++i) token += "0123456789abcdef"[source() % 16];
  return token;
}

}  // namespace ddpffi
