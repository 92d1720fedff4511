// Living inside someone else's process: its forks, its signals and its exit.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace ddpffi {

// Goes up in the child at each fork. An object made under another value belongs to the parent,
// whose threads are gone and whose sockets are shared: leak it, and never use or destroy it.
uint64_t fork_generation();

// Starts a thread that blocks all signals, so that the host's handlers run on the host's threads.
std::thread start_library_thread(const char* name, std::function<void()> body);
bool on_library_thread();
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

// The process's one T, behind a lock that no fork can catch held. It is never destroyed, because
// threads may outlive static destructors. If T has them, before_fork() and
// after_fork_in_parent() run under that lock, and after_fork() runs in the child.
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

}  // namespace ddpffi
