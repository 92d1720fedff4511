// Tells an event loop, through a descriptor, which work has ended.
#pragma once

#include <list>

#include "base/fd.h"
#include "work/work.h"

namespace ddpffi {

class Completions : public std::enable_shared_from_this<Completions> {
 public:
  // Readable while there is something to collect.
  int descriptor();
  // `handle` can be collected once `work` has ended.
  void add(Work& work, DdpWork* handle);
  // Null if there is nothing.
  DdpWork* collect();

 private:
  void make_readable() const;

  std::mutex mutex_;
  std::list<DdpWork*> ended_;
  // A pipe and not an eventfd, which Node cannot poll. The first descriptor() opens it.
  Fd readable_;
  Fd writable_;
};

}  // namespace ddpffi
