// Chooses between torch's Gloo and the system's.
#pragma once

#include "control/team.h"
#include "loader/gloo_engine.h"

namespace ddpffi {

// Null until the process has chosen one, and unchanged after that.
extern std::atomic<const GlooEngine*> chosen_gloo;

// Returns the process's Gloo, which the first call chooses and loads. Throws, naming `user`, if
// there is none. It may call the runtime's locator of plug-ins, so hold no lock.
const GlooEngine& gloo_engine(const char* user = "linking ranks that share no memory");
// Every rank calls. Throws on all of them unless they have the same Gloo.
void require_same_gloo(const Team& team, WaitContext& waiter);

}  // namespace ddpffi
