// Sends a call through torch's dispatcher as a c10d:: operator, for those who watch it: dispatch
// modes, tensor subclasses and the profiler.
#pragma once

#include "group/group.h"

namespace ddpffi {

// On the path of every call: it allocates nothing and counts no references.
bool is_watched(const Request& request);

// As Group::run and Group::start. What no operator can express goes straight to the group.
int64_t run_watched(const std::shared_ptr<Group>& group, Request& request);
std::shared_ptr<Work> start_watched(const std::shared_ptr<Group>& group, Request& request);

}  // namespace ddpffi
