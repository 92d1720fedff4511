// Threads, callbacks and global state that are safe under the runtime's forks, signals and exit.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "ddpffi.h"

namespace ddpffi {

// Goes up in the child at each fork. An object made under another value belongs to the parent,
// whose threads are gone and whose sockets are shared: leak it, and never use or destroy it.
uint64_t fork_generation();

// Starts a thread that blocks all signals, so that the runtime's handlers run on its own threads.
std::thread start_library_thread(const char* name, std::function<void()> body);
bool on_library_thread();
// While this lasts, the thread counts as one of the library's, which never call into the runtime.
class AsLibraryThread {
 public:
  AsLibraryThread();
  AsLibraryThread(const AsLibraryThread&) = delete;
  AsLibraryThread& operator=(const AsLibraryThread&) = delete;
  ~AsLibraryThread();

 private:
  bool was_library_thread_;
};
// Joins `thread`, or detaches it if it is the calling one.
void finish_thread(std::thread& thread);

// While this lasts, the thread can write to a closed socket without raising SIGPIPE.
class NoSigpipe {
 public:
  NoSigpipe();
  NoSigpipe(const NoSigpipe&) = delete;
  NoSigpipe& operator=(const NoSigpipe&) = delete;
  ~NoSigpipe();

 private:
  bool was_blocked_;
};

// When this process was started or forked, to a hundredth of a second.
std::chrono::system_clock::time_point process_start();

// Unguessable hexadecimal text.
std::string random_token();

// A callback into the runtime, with the user data that must be released after its last call.
template <class Function>
class RuntimeCallback {
 public:
  RuntimeCallback(Function function, void* user_data, DdpRelease release)
      : function_(function), user_data_(user_data), release_(release) {}
  RuntimeCallback(const RuntimeCallback&) = delete;
  RuntimeCallback& operator=(const RuntimeCallback&) = delete;
  ~RuntimeCallback() {
    if (release_ != nullptr) release_(user_data_);
  }

  explicit operator bool() const { return function_ != nullptr; }

  template <class... Arguments>
  auto operator()(Arguments... arguments) const {
    return function_(user_data_, arguments...);
  }

 private:
  Function function_;
  void* user_data_;
  DdpRelease release_;
};

// The process's one T, behind a lock. A fork takes that lock, so the child never finds it held. The
// T is never destroyed, because threads may outlive static destructors. If T has them,
// before_fork() and after_fork_in_parent() run under the lock, and after_fork() runs in the child.
template <class T>
class ProcessWide {
 public:
  static ProcessWide lock() { return ProcessWide(); }

  T* operator->() { return &state().value; }
  T& operator*() { return state().value; }

 private:
  struct State {
    std::mutex mutex;
    T value;
  };

  static State& state() {
    static State* const instance = [] {
      auto* created = new State();
      pthread_atfork(
          [] {
            state().mutex.lock();
            if constexpr (requires(T value) { value.before_fork(); }) {
              state().value.before_fork();
            }
          },
          [] {
            if constexpr (requires(T value) { value.after_fork_in_parent(); }) {
              state().value.after_fork_in_parent();
            }
            state().mutex.unlock();
          },
          [] {
            if constexpr (requires(T value) { value.after_fork(); }) {
              state().value.after_fork();
            }
            state().mutex.unlock();
          });
      return created;
    }();
    return *instance;
  }

  std::lock_guard<std::mutex> guard_{state().mutex};
};

// On a thread of the runtime, calls `read`, which may use getenv, and remembers its result. On a
// library thread, where getenv would race with the runtime's setenv, returns the result that was
// last remembered, or `fallback`. Pass a lambda: each lambda's type has its own memory.
template <class Value, class Read>
Value read_or_recall(const Value& fallback, const Read& read) {
  struct LastRead {
    std::optional<Value> value;
  };
  if (on_library_thread()) return ProcessWide<LastRead>::lock()->value.value_or(fallback);
  Value value = read();
  ProcessWide<LastRead>::lock()->value = value;
  return value;
}

}  // namespace ddpffi
