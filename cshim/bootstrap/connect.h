// Links ranks that share only a store into a team.
#pragma once

#include "control/agreement.h"
#include "store/store.h"

namespace ddpffi {

// Goes up whenever ranks of two releases could misunderstand each other.
inline constexpr int kProtocolVersion = 3;

// `terms` is what all ranks must agree on, in words: "2 ranks, backend auto". `job` is the name of
// the job whose ranks may take part. Returns once every rank has the links to its neighbours, and
// this one needs the store no more.
Team connect_ranks(const Store& store, int64_t rank, int64_t size, const std::string& terms,
                   const std::string& job, Millis timeout);
// For a group with stock ranks, which cannot be linked to.
Team team_without_links(int64_t rank, int64_t size);
// Every rank must call this. Returns once all ranks are linked to their neighbours.
void await_links(const Team& team, WaitContext& waiter);
// For a rank that cannot form a group: enters the rendezvous only to tell the others why.
void decline_rendezvous(const Store& store, int64_t rank, int64_t size, const std::string& reason,
                        Millis timeout);

}  // namespace ddpffi
