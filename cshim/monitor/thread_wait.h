// The threads of this process that sleep until a call ends, apart from those that run the call.
#pragma once

#include <pthread.h>

#include <vector>

#include "base/process.h"
#include "base/waiting.h"

namespace ddpffi {

// A thread holds one for as long as it waits.
class ThreadWait {
 public:
  enum Kind : uint8_t { kCollective, kMessage, kSubgroupRendezvous };
  struct Entry {
    Kind kind;
    // The wait's own, which may be shorter than the call's.
    Millis timeout;
    // How many ranks a rendezvous needs.
    int64_t ranks;
    pthread_t thread = pthread_self();
    bool is_runtimes = !on_library_thread();
  };

  explicit ThreadWait(Kind kind, Millis timeout = kForever, int64_t ranks = 0);
  ThreadWait(const ThreadWait&) = delete;
  ThreadWait& operator=(const ThreadWait&) = delete;
  ~ThreadWait();

  static std::vector<Entry> all();
  // Whether a thread of the runtime waits for a collective that another thread runs.
  static bool runtime_awaits_collective();

 private:
  const Entry entry_;
};

}  // namespace ddpffi
