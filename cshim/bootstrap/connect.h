// Ranks that share only a store become a team with links.
#pragma once

#include "control/agreement.h"
#include "store/store.h"

namespace ddpffi {

inline constexpr const char* kForming = "forming the process group";
// Goes up whenever ranks of two releases could misunderstand each other.
inline constexpr int kProtocolVersion = 3;

// `terms` is what all ranks must agree on, in words: "2 ranks, backend auto". Returns once every
// rank has the links to its neighbours, and this one needs the store no more.
Team connect_ranks(const Store& store, int64_t rank, int64_t size, const std::string& terms,
                   Millis timeout);
// Every rank calls, to wait until all have those links.
void await_links(const Team& team, Watch& watch);
// For a rank that cannot form a group: goes to the meeting only to tell the others why.
void decline_meeting(const Store& store, int64_t rank, int64_t size, const std::string& reason,
                     Millis patience);

}  // namespace ddpffi
