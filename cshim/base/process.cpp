#include "base/process.h"

#include <atomic>
#include <csignal>
#include <random>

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

}  // namespace

uint64_t fork_generation() { return generation.load(std::memory_order_relaxed); }

std::thread start_library_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  return std::thread([name, body = std::move(body)] {
    is_library_thread = true;
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

bool on_library_thread() { return is_library_thread; }

void finish_thread(std::thread& thread) {
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
}

std::string random_token() {
  std::random_device source("/dev/urandom");
  std::string token;
  for (int i = 0; i < 32; ++i) token += "0123456789abcdef"[source() % 16];
  return token;
}

}  // namespace ddpffi
