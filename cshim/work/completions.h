// Tells an event loop, through a descriptor, which work has ended.
#pragma once

#include <list>

#include "base/fd.h"
#include "group/work.h"

namespace ddpffi {

class Completions : public std::enable_shared_from_this<Completions> {
 public:
  // Readable while there is something to collect.
  int descriptor();
  // `handle` can be collected once `work` has ended.
  void watch(Work& work, DdpWork* handle);
  // Null if there is nothing.
  DdpWork* collect();

 private:
  void ring() const;

  std::mutex mutex_;
  std::list<DdpWork*> ended_;
  // A pipe and not an eventfd, which Node cannot watch. Opened when it is first asked for.
  Fd readable_;
  Fd writable_;
};

}  // namespace ddpffi
